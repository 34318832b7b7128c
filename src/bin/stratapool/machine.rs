//! What a replay needs of a backend beyond its memory.

use std::sync::Arc;

use stratapool::{Backend, Cuda, Result, Sim};

pub trait Machine: Backend {
    /// As `--backend` spells it.
    const NAME: &str;

    fn create_stream(&self) -> Result<Arc<Self::Stream>>;

    /// The free device memory by the driver's own account, if there is a driver.
    fn driver_free_bytes(&self) -> Result<Option<usize>>;
}

impl Machine for Cuda {
    const NAME: &str = "cuda";

    fn create_stream(&self) -> Result<Arc<Self::Stream>> {
        Ok(self.context().new_stream()?)
    }

    fn driver_free_bytes(&self) -> Result<Option<usize>> {
        let (free, _total) = self.context().mem_get_info()?;
        Ok(Some(free))
    }
}

impl Machine for Sim {
    const NAME: &str = "sim";

    fn create_stream(&self) -> Result<Arc<Self::Stream>> {
        Ok(self.new_stream())
    }

    fn driver_free_bytes(&self) -> Result<Option<usize>> {
        Ok(None)
    }
}

/// Follows how far the driver's free memory falls below where it began.
pub struct DriverGauge {
    free_at_start: usize,
    least_free: usize,
    memory_calls: u64,
}

impl DriverGauge {
    /// `None` if there is no driver to ask.
    pub fn start(machine: &impl Machine) -> Result<Option<Self>> {
        let memory_calls = machine.calls().memory();
        let gauge = |free| Self { free_at_start: free, least_free: free, memory_calls };
        Ok(machine.driver_free_bytes()?.map(gauge))
    }

    /// Asks the driver only if the pool has got or returned memory since the last time. The count
    /// of calls shows that, where `Pool::stats` would visit every stream and settle its frees.
    pub fn sample(&mut self, machine: &impl Machine) -> Result<()> {
        let memory_calls = machine.calls().memory();
        if std::mem::replace(&mut self.memory_calls, memory_calls) != memory_calls
            && let Some(free) = machine.driver_free_bytes()?
        {
            self.least_free = self.least_free.min(free);
        }
        Ok(())
    }

    pub fn peak_bytes(&self) -> usize {
        self.free_at_start - self.least_free
    }
}
