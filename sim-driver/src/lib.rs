//! `libcuda.so` for tests: stratapool's simulated machine behind the CUDA driver's ABI.
//!
//! The machine has the queues, the captures and the page table. This crate adds the driver's handles
//! and their rules. `docs/testing.md` says how to use it. Each module uses only those below it:
//!
//! | module | job |
//! | --- | --- |
//! | `api` | the entry points, one file for each chapter of `cuda.h` |
//! | `kernels`, `transfer` | work to queue: the kernels of `kernels/*.cu` in Rust; copies and fills |
//! | `progress` | when queued work runs |
//! | `memory` | segments, and the driver's own pools |
//! | `sharing` | device memory that other processes have too |
//! | `driver` | all shared state, under one lock |
//! | `abi` | what every entry point does, and the macro that declares them |
//! | `objects`, `host` | what handles stand for; memory that the CPU can touch |
//! | `process`, `thread` | forks and exit; a thread's context stack, capture mode and callbacks |
//! | `status` | `CUresult`, and misuse |

mod abi;
mod api;
mod driver;
mod host;
mod kernels;
mod memory;
mod objects;
mod process;
mod progress;
mod sharing;
mod status;
mod thread;
mod transfer;
