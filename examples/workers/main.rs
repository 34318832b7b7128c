//! A task runtime whose workers take all their memory from one pool.
//!
//! Five CPU workers run tasks with scratch of mixed sizes, while a GPU worker stages data and runs a
//! long kernel. On a GPU the same tasks then run with scratch from `cuMemHostAlloc`, as they do in a
//! runtime that pins all its host memory. With no GPU, the pool runs on `Sim`.

mod device;
mod tasks;

use std::process::ExitCode;
use std::time::{Duration, Instant};

use device::Device;
use stratapool::prelude::*;
use tasks::Ledger;

type Outcome<T> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

const CPU_WORKERS: u64 = 5;
const TASKS_EACH: u64 = 1000;
const KERNELS: u32 = 4;
const KERNEL_TIME: Duration = Duration::from_millis(200);

/// Runs the CPU workers beside `gpu_worker`, and returns each worker's ledger.
fn run_workers<W: FnMut(u64, &mut Ledger) -> Outcome<()>>(
    cpu_worker: impl Fn(&str) -> W + Sync,
    gpu_worker: impl FnOnce(&mut Ledger, &(dyn Fn() + Sync)) -> Outcome<()>,
) -> Outcome<Vec<(String, Ledger)>> {
    let kernel_is_running = std::sync::OnceLock::new();
    std::thread::scope(|scope| {
        let (cpu_worker, kernel_is_running) = (&cpu_worker, &kernel_is_running);
        let spawn = |number| {
            scope.spawn(move || {
                let (name, mut ledger) = (format!("cpu-{number}"), Ledger::default());
                let mut run = cpu_worker(&name);
                kernel_is_running.wait();
                (0..TASKS_EACH)
                    .try_for_each(|task| run(number * TASKS_EACH + task, &mut ledger))?;
                Ok((name, ledger))
            })
        };
        let workers: Vec<_> = (0..CPU_WORKERS).map(spawn).collect();
        let (mut ledger, start_the_others) = (Ledger::default(), || _ = kernel_is_running.set(()));
        let outcome =
            gpu_worker(&mut ledger, &start_the_others).map(|()| ("gpu-0".to_owned(), ledger));
        start_the_others();
        workers
            .into_iter()
            .map(|worker| worker.join().expect("a worker panicked"))
            .chain([outcome])
            .collect()
    })
}

/// A CPU worker on the pool.
fn pooled_tasks<B: Backend>(
    pool: &Pool<B>,
    name: &str,
) -> impl FnMut(u64, &mut Ledger) -> Outcome<()> + use<B> {
    let mut worker = pool.cpu_worker(name);
    move |task, ledger| {
        let ended = worker.scope(|scratch| -> Outcome<Instant> {
            // SAFETY: a task writes its scratch before it reads it.
            let pieces =
                tasks::sizes(task).map(|len| ledger.allocate(|| unsafe { scratch.uninit(len) }));
            tasks::compute(task, pieces.collect::<Result<_, _>>()?)?;
            Ok(Instant::now())
        })?;
        ledger.end_task(ended.elapsed());
        Ok(())
    }
}

fn on_the_pool<D: Device>(device: &D) -> Outcome<()> {
    let pool = Pool::builder().build(device.backend())?;
    let mut worker = pool.gpu_worker("gpu-0", device.stream());
    let started = Instant::now();
    let ledgers = run_workers(
        |name| pooled_tasks(&pool, name),
        |ledger, launched| {
            (0..KERNELS).try_for_each(|round| {
                device::pooled_round(device, &pool, &mut worker, round, ledger, launched)
            })
        },
    )?;
    print_ledgers("With scratch from the pool", &ledgers, D::IS_REAL.then(|| started.elapsed()));
    println!("\nWhere the memory lived:\n{}", pool.stats());

    // Alone, so that every call and every pinned byte would be theirs.
    let pool = Pool::builder().build(device.backend())?;
    let calls_before = pool.backend().calls().total();
    run_workers(|name| pooled_tasks(&pool, name), |_, _| Ok(()))?;
    let (calls, pinned) =
        (pool.backend().calls().total() - calls_before, pool.stats().pinned.peak_reserved_bytes);
    println!("\nThe CPU workers by themselves: {calls} driver calls, {pinned} bytes pinned.");
    if calls > 0 || pinned > 0 {
        return Err("CPU scratch reached the driver".into());
    }
    Ok(())
}

/// `elapsed` is `None` on `Sim`, where the GPU worker's times would mean nothing.
fn print_ledgers(title: &str, ledgers: &[(String, Ledger)], elapsed: Option<Duration>) {
    let ms = |time: Duration| format!("{:.3}", time.as_secs_f64() * 1e3);
    println!("\n{title}{}:", elapsed.map_or(String::new(), |time| format!(", in {} ms", ms(time))));
    println!(
        "{:8}{:>8}{:>16}{:>16}{:>20}",
        "worker", "tasks", "allocating, ms", "freeing, ms", "slowest free, ms"
    );
    for (name, ledger) in ledgers {
        let is_timed = elapsed.is_some() || name.starts_with("cpu");
        let times = [ledger.allocating, ledger.freeing, ledger.slowest_free];
        let [allocating, freeing, slowest] =
            times.map(|time| if is_timed { ms(time) } else { "-".into() });
        println!("{name:8}{:>8}{allocating:>16}{freeing:>16}{slowest:>20}", ledger.tasks);
    }
}

fn run() -> Outcome<()> {
    match Cuda::open(0) {
        Ok(cuda) => {
            println!("Running on {}.", cuda.context().name()?);
            let gpu = device::Gpu::new(cuda)?;
            on_the_pool(&gpu)?;
            let started = Instant::now();
            let ledgers = run_workers(
                |_| |task, ledger: &mut Ledger| gpu.driver_task(task, ledger),
                |ledger, launched| {
                    (0..KERNELS).try_for_each(|round| gpu.driver_round(round, ledger, launched))
                },
            )?;
            print_ledgers("With scratch from cuMemHostAlloc", &ledgers, Some(started.elapsed()));
        }
        Err(error) => {
            println!("Running on Sim, with no GPU timings ({error}).");
            on_the_pool(&device::Simulated::new())?;
        }
    }
    println!("\nAll results are correct.");
    Ok(())
}

fn main() -> ExitCode {
    run().map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
