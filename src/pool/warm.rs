//! Paying the costs of first use before they matter.
#![forbid(unsafe_code)]

use std::sync::Arc;

use super::Pool;
use crate::backend::Backend;
use crate::error::Result;

/// How many events are made ready. A buffer with work under way needs one or two.
const EVENTS: usize = 256;

impl<B: Backend> Pool<B> {
    /// Pays what the first work on `stream` would: it binds the stream to the pool, makes events, has
    /// the driver set up each kind of fill and copy, and starts the [timer](Self::time)'s clock. Then
    /// it waits for the stream.
    ///
    /// Pages and page faults are paid by the `reserve` of each kind of memory. Call those first, and
    /// this then takes its few bytes from them.
    ///
    /// ```
    /// use stratapool::prelude::*;
    ///
    /// let sim = Sim::new();
    /// let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim.clone())?);
    /// pool.device(&stream).reserve(32 << 20)?;
    /// pool.pinned().reserve(8 << 20)?;
    /// pool.warm_up(&stream)?;
    ///
    /// let before = sim.calls().memory();
    /// let frame = pool.pinned().zeros::<u8>(648 * 488)?;
    /// pool.device(&stream).pitched_zeros::<u8>(648, 488)?.upload(&frame, 648, &stream)?;
    /// assert_eq!(sim.calls().memory(), before);
    /// # Ok::<(), Error>(())
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`time`](Self::time), or if there is no room for 2 KiB of device memory.
    pub fn warm_up(&self, stream: &Arc<B::Stream>) -> Result<()> {
        let (rehearsed, timer) = self.time(stream, || self.rehearse(stream))?;
        rehearsed?;
        let driver = self.backend().driver();
        // All at once, so that each is a new one. They go to the backend's cache when they drop.
        let events = (0..EVENTS).map(|_| driver.event(driver.context(), false));
        let events = events.collect::<Result<Vec<_>>>()?;
        let raw = driver.identify(&**stream)?;
        events.iter().try_for_each(|event| event.record(raw))?;
        events[EVENTS - 1].wait()?;
        timer.read().map(drop)
    }

    /// The driver loads the code for each of these, and makes its own staging, when it is first used.
    fn rehearse(&self, stream: &Arc<B::Stream>) -> Result<()> {
        const SIDE: usize = 2;
        let device = self.device(stream).tag("warm-up");
        let mut pinned = self.pinned().tag("warm-up").or_pageable().zeros::<u8>(SIDE * SIDE)?;
        let mut pageable = [0; SIDE * SIDE];

        let (mut line, other) = (device.copy_of(&pageable)?, device.zeros(SIDE * SIDE)?);
        line.upload(&pinned, stream)?;
        line.copy_from(&other, stream)?;
        line.download(&mut pinned, stream)?;
        line.copy_to_slice(&mut pageable, stream)?;
        drop((line, other));

        let mut rows = device.pitched_zeros(SIDE, SIDE)?;
        rows.fill_zeros(stream)?;
        rows.upload(&pinned, SIDE, stream)?;
        rows.copy_from(&*device.pitched_zeros(SIDE, SIDE)?, stream)?;
        rows.download(&mut pinned, SIDE, stream)?;
        pinned.read().map(drop)
    }
}
