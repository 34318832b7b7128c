//! A serving loop for two models that do not fit on the device together. The one that is not wanted sleeps,
//! and each request's cache grows in place, a token at a time.
//!
//! ```text
//! cargo run --release --example serving
//! ```
//!
//! Copies stand in for the kernels, so it runs on the simulator where there is no GPU.

use std::process::ExitCode;
use std::sync::Arc;

use stratapool::Partition;
use stratapool::prelude::*;

/// The values that one token adds to a cache.
const ROW: usize = 1 << 16;
const VOCABULARY: usize = 192;
const MOST_TOKENS: usize = 4096;
/// Each model's weights take 48 MiB.
const LIMIT: usize = 80 << 20;

struct Model<B: Backend> {
    partition: Partition<B>,
    /// A row for each token.
    weights: DeviceBuffer<u32, B>,
}

fn weight(model: usize, token: usize) -> u32 {
    (1000 * model + token) as u32
}

impl<B: Backend> Model<B> {
    fn load(pool: &Pool<B>, stream: &Arc<B::Stream>, number: usize) -> Result<Self, Error> {
        let partition = pool.partition(format!("model {number}"));
        let values: Vec<_> = (0..VOCABULARY * ROW).map(|at| weight(number, at / ROW)).collect();
        let weights = partition.device(stream).tag("weights").copy_of(&values)?;
        partition.sleep()?;
        Ok(Self { partition, weights })
    }

    /// Returns the first value of each token's row, as the cache has it at the end.
    fn answer(&self, stream: &Arc<B::Stream>, tokens: &[usize]) -> Result<Vec<u32>, Error> {
        let mut cache = self.partition.device(stream).tag("cache").growable(MOST_TOKENS * ROW)?;
        for &token in tokens {
            let end = cache.len();
            cache.resize(end + ROW)?;
            cache
                .slice_mut(end..)
                .copy_from(&self.weights.slice(token * ROW..).slice(..ROW), stream)?;
        }
        cache.chunks_exact(ROW).map(|row| Ok(row.slice(..1).to_vec()?[0])).collect()
    }
}

fn serve<B: Backend>(backend: B) -> Result<(), Error> {
    let stream = backend.new_stream()?;
    let pool = Pool::builder().device_limit(LIMIT).build(backend)?;
    let models = [Model::load(&pool, &stream, 0)?, Model::load(&pool, &stream, 1)?];
    for (wanted, length) in [(0, 30), (0, 120), (1, 70), (0, 5), (1, 128)] {
        // Each of these does nothing if the partition is that way already.
        models[1 - wanted].partition.sleep()?;
        models[wanted].partition.wake()?;

        let tokens: Vec<_> = (0..length).map(|at| at * 7 % VOCABULARY).collect();
        let answer = models[wanted].answer(&stream, &tokens)?;
        assert!(tokens.iter().map(|&token| weight(wanted, token)).eq(answer));
        let stats = pool.stats();
        let [device, pinned] =
            [stats.device.reserved_bytes, stats.pinned.live_bytes].map(|it| it >> 20);
        println!(
            "model {wanted}, {length:3} tokens: {device} MiB on the device, {pinned} MiB asleep"
        );
    }
    Ok(())
}

fn main() -> ExitCode {
    let outcome = Cuda::open(0).map_or_else(
        |why| {
            println!("On the simulator ({why}).");
            serve(Sim::new())
        },
        serve,
    );
    outcome
        .inspect_err(|error| eprintln!("error: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
