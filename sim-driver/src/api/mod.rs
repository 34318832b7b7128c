//! The entry points. Their names and signatures are those of `cuda.h`, with every handle a `usize`.
#![allow(non_snake_case)]

mod captures;
mod contexts;
mod controls;
mod copies;
mod devices;
mod events;
mod fills;
mod graphs;
mod ipc;
mod launches;
mod lookup;
mod pages;
mod pointers;
mod pools;
mod segments;
mod streams;
