//! Kernel arguments, and views for the few calls that insist on cudarc's own types.
//!
//! `.arg()` runs before the launch, and nothing of ours runs after it. So the pool does the waiting
//! itself, and where cudarc tracks events it passes a view of a fence's tracker, which makes the launch
//! record that fence. Where cudarc does not, the stream is fenced later, if the pool can hold it.

use std::any::Any;
use std::sync::Arc;

use cudarc::driver::{CudaStream, CudaView, CudaViewMut, LaunchArgs, PushKernelArg};

use super::convert::defer;
use super::peek;
use super::tracker::{OFFERED, Tracker, new_fence};
use crate::backend::cuda::{Device, raw_handle};
use crate::backend::{Fence, RawStream};
use crate::buffer::{DeviceArray, DeviceView, OnStream, Span};
use crate::error::{Error, Result};
use crate::order::{Intent, Tracking, Use};

/// A view of a fence's tracker, at a span's address.
struct Anchor {
    view: CudaView<'static, u8>,
    /// Owns what the view borrows.
    fence: Fence,
}

/// A tracker for the views that callers get. Nothing waits for its events on the pool's behalf.
struct Loose(Fence);

impl Span<'_> {
    /// The anchor that `matches`, made if there is none. It stays until the span is next borrowed
    /// exclusively.
    fn anchor<A: Any + Send + Sync>(
        &self,
        matches: impl Fn(&A) -> bool,
        make: impl FnOnce() -> Result<A>,
    ) -> Result<&A> {
        let mut anchors = self.anchors.0.get_or_init(Box::default).lock();
        let found = anchors.iter().position(|anchor| anchor.downcast_ref().is_some_and(&matches));
        if found.is_none() {
            anchors.push(Box::new(make()?));
        }
        let anchor: &A =
            anchors[found.unwrap_or(anchors.len() - 1)].downcast_ref().expect("just matched");
        // SAFETY: the anchor is boxed, and only `&mut self` drops one.
        Ok(unsafe { &*std::ptr::from_ref(anchor) })
    }

    /// Orders a launch, and returns the view to pass if it is to record a fence.
    fn begin_launch(&self, next: Use) -> Result<Option<&CudaView<'static, u8>>> {
        let Some(fence) = self.block.begin(next)? else { return Ok(None) };
        let make = || {
            let address = self.address as usize;
            let view = Tracker::of(&fence)?.slice.slice(address..=address);
            // SAFETY: the anchor keeps the tracker alive, and lends the view only for its own borrow.
            let view = unsafe { std::mem::transmute::<CudaView<u8>, CudaView<'static, u8>>(view) };
            Ok(Anchor { view, fence: fence.clone() })
        };
        Ok(Some(&self.anchor(|anchor: &Anchor| Arc::ptr_eq(&anchor.fence, &fence), make)?.view))
    }

    /// What a plain `.arg()` is, going by the launch's own account of its stream.
    fn use_by(&self, launch: &LaunchArgs, intent: Intent) -> Result<Use<'_>> {
        let home = &self.home().stream;
        let home_tracks =
            self.stream::<CudaStream>().context().is_managing_stream_synchronization();
        let at_home = || {
            let tracking = if home_tracks { OFFERED } else { Tracking::Untracked(home.handle()) };
            Ok(self.use_on(home.raw, intent, tracking))
        };
        let handle = peek::launch_handle(launch).map(raw_handle);
        // Every context's default streams have the same handles.
        let is_unique =
            home.raw.handle > RawStream::PER_THREAD || !Device::of(&*home.driver)?.has_peers();
        if is_unique
            && handle.is_some_and(|handle| RawStream::new(home.raw.context, handle) == home.raw)
        {
            return at_home();
        }
        match handle.zip(peek::launch_context(launch)) {
            Some((handle, (context, tracks))) => match RawStream::new(context, handle) {
                stream if stream == home.raw => at_home(),
                stream => {
                    Ok(self.use_on(stream, intent, if tracks { OFFERED } else { Tracking::None }))
                }
            },
            None if home_tracks => {
                Err(Error::Unsupported("this cudarc hides a launch's stream: use `.on(&stream)`"))
            }
            None => at_home(),
        }
    }

    fn push<'a>(&'a self, launch: &mut LaunchArgs<'a>, next: Result<Use>, stream: &CudaStream) {
        match next.and_then(|next| self.begin_launch(next)) {
            Ok(Some(view)) => _ = launch.arg(view),
            Ok(None) => _ = launch.arg(&self.address),
            Err(error) => {
                defer(error, &self.block, stream);
                launch.arg(&self.address);
            }
        }
    }

    /// Orders work on `stream` that will be given a view of the returned fence's tracker.
    fn begin_loose(
        &self,
        stream: &Arc<CudaStream>,
        intent: Intent,
    ) -> Result<impl FnOnce() -> Result<Fence>> {
        let driver = &self.home().stream.driver;
        let raw = driver.identify(&**stream)?;
        self.block.begin(self.use_on(raw, intent, Tracking::Lazy(stream)))?;
        Ok(move || new_fence(&**driver, raw.context, true))
    }
}

// SAFETY: it pushes one device address, and the borrow keeps the memory alive until the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b DeviceView<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b DeviceView<'_, T>) -> &mut Self {
        let next = view.span.use_by(self, Intent::Read);
        view.span.push(self, next, view.stream());
        self
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b DeviceArray<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, array: &'b DeviceArray<'_, T>) -> &mut Self {
        self.arg(&array.view)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut DeviceArray<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, array: &'b mut DeviceArray<'_, T>) -> &mut Self {
        let intent = array.view.span.write_intent();
        let next = array.span.use_by(self, intent);
        array.view.span.push(self, next, array.view.stream());
        self
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a> PushKernelArg<OnStream<'b>> for LaunchArgs<'a> {
    fn arg(&mut self, OnStream { span, stream, intent }: OnStream<'b>) -> &mut Self {
        let home = &span.home().stream;
        let next = home.driver.identify(&**stream).map(|raw| {
            // Once other threads take part, an event now is safer than a fence from outside later.
            let is_lazy = raw == home.raw && !span.home().timeline.is_contested();
            let eager = !is_lazy && stream.context().is_managing_stream_synchronization();
            span.use_on(raw, intent, if eager { OFFERED } else { Tracking::Lazy(stream) })
        });
        span.push(self, next, stream);
        self
    }
}

impl<T> DeviceView<'_, T> {
    /// The values as cudarc's own view, for calls that take nothing else, such as those of an NCCL
    /// group. It is ordered as by [`read_on`](Self::read_on), so use it on that stream only.
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn cuda_view(&self, stream: &Arc<CudaStream>) -> Result<CudaView<'_, T>> {
        let make = self.span.begin_loose(stream, Intent::Read)?;
        let Loose(fence) = self.span.anchor(|_| true, || make().map(Loose))?;
        let bytes = Tracker::of(fence)?.slice.slice(self.address() as usize..);
        // SAFETY: the memory at this address holds `len` values of `T`.
        unsafe { bytes.transmute(self.len()) }
            .ok_or(Error::LengthOverflow { len: self.len(), element_size: size_of::<T>() })
    }
}

impl<T> DeviceArray<'_, T> {
    /// Like [`cuda_view`](DeviceView::cuda_view), to write. It is ordered as by [`on`](DeviceView::on).
    ///
    /// # Errors
    ///
    /// If the driver fails.
    pub fn cuda_view_mut(&mut self, stream: &Arc<CudaStream>) -> Result<CudaViewMut<'_, T>> {
        let (address, len) = (self.address() as usize, self.len());
        let intent = self.view.span.write_intent();
        let mut fence = self.view.span.begin_loose(stream, intent)?()?;
        let mut bytes = Tracker::of_mut(&mut fence)?.slice.slice_mut(address..);
        // SAFETY: the memory at this address holds `len` values of `T`. The view refers only to the
        // tracker, which is on the heap, and which the anchor keeps for as long as `self` is borrowed.
        let view = unsafe {
            bytes
                .transmute_mut::<T>(len)
                .map(|view| std::mem::transmute::<CudaViewMut<T>, CudaViewMut<T>>(view))
        };
        self.view.span.anchor(|_| false, || Ok(Loose(fence)))?;
        view.ok_or(Error::LengthOverflow { len, element_size: size_of::<T>() })
    }
}
