//! Images and matrices in device memory, whose rows are padded.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, RangeBounds};
use std::sync::Arc;

use super::view::within;
use super::{DeviceArray, OnStream};
use crate::allocator::{Allocator, Held};
use crate::backend::Backend;
use crate::backend::cuda::Cuda;
use crate::error::{Error, Result};
use crate::request::{Access, Request};
use crate::residency::Residency;
use crate::stats::Allocation;

/// What every device asks of a texture's first address. Each row starts on a multiple, as it does
/// with `cuMemAllocPitch`, so any run of whole rows can be a texture.
const TEXTURE_ALIGN: usize = 512;

/// Rows in device memory that a pool gave out: a [`PitchedArray`] that may live as long as it likes.
pub type PitchedBuffer<T, B = Cuda> = PitchedArray<'static, T, B>;

/// Rows of values in device memory, to read and write: a [`PitchedBuffer`], or scratch or a region
/// that lives for `'a`. It derefs to the [`PitchedView`] that has the methods for reading.
///
/// As a kernel's argument it is its first address. The pool orders its uses as a [`DeviceArray`]'s.
///
/// ```
/// use stratapool::prelude::*;
///
/// let sim = Sim::new();
/// let (stream, pool) = (sim.new_stream(), Pool::builder().build(sim)?);
/// let mut image = pool.device(&stream).pitched_zeros::<u8>(4, 3)?;
/// assert_eq!(image.pitch(), 512);
///
/// // Two rows of two values, which start three values apart.
/// image.region_mut(1..3, 1..).copy_from_slice(&[1, 2, 0, 3, 4], 3, &stream)?;
/// assert_eq!(image.to_vec()?, [0, 0, 0, 0, 0, 1, 2, 0, 0, 3, 4, 0]);
/// # Ok::<(), Error>(())
/// ```
pub struct PitchedArray<'a, T, B = Cuda> {
    pub(crate) view: PitchedView<'a, T, B>,
    /// A region can be written, so `T` must not vary.
    invariant: PhantomData<fn(T)>,
}

/// Rows of values in device memory, to read. A [`PitchedArray`] derefs to one, and
/// [`region`](Self::region) makes one of a part.
pub struct PitchedView<'a, T, B = Cuda> {
    /// From the first value to the last. It is never handed out, since the padding may be stale.
    pub(crate) bytes: DeviceArray<'a, u8, B>,
    width: usize,
    height: usize,
    pitch: usize,
    values: PhantomData<fn() -> T>,
}

impl<'a, T, B: Backend> PitchedArray<'a, T, B> {
    /// The values are whatever the memory held last.
    #[inline]
    pub(crate) fn allocate(
        from: &impl Allocator<'a>,
        access: Access,
        (width, height): (usize, usize),
    ) -> Result<Self> {
        let row = Request::array::<T>(width, access)?;
        let align = row.align.max(TEXTURE_ALIGN);
        let pitch = row.size.next_multiple_of(align);
        let size = pitch.checked_mul(height).filter(|&size| size <= isize::MAX as usize);
        let size = size.ok_or(Error::LengthOverflow { len: height, element_size: pitch })?;
        let block = from.allocate(Request::new(size, access).align(align))?.into_held()?;
        Ok(Self::writing(PitchedView::new(block, width, height, pitch)))
    }

    fn writing(view: PitchedView<'a, T, B>) -> Self {
        Self { view, invariant: PhantomData }
    }

    /// A region of interest, to write.
    ///
    /// # Panics
    ///
    /// If a range is out of bounds.
    pub fn region_mut(
        &mut self,
        columns: impl RangeBounds<usize>,
        rows: impl RangeBounds<usize>,
    ) -> PitchedArray<'_, T, B> {
        PitchedArray::writing(self.view.region(columns, rows))
    }

    /// A region of interest to write, unless a range is out of bounds.
    pub fn try_region_mut(
        &mut self,
        columns: impl RangeBounds<usize>,
        rows: impl RangeBounds<usize>,
    ) -> Option<PitchedArray<'_, T, B>> {
        self.view.try_region(columns, rows).map(PitchedArray::writing)
    }
}

impl<'a, T, B: Backend> PitchedView<'a, T, B> {
    #[inline]
    fn new(block: Held<'a>, width: usize, height: usize, pitch: usize) -> Self {
        let len = height.checked_sub(1).map_or(0, |above| above * pitch + width * size_of::<T>());
        Self { bytes: DeviceArray::new(block, len), width, height, pitch, values: PhantomData }
    }

    /// The number of values in a row.
    pub fn width(&self) -> usize {
        self.width
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.height
    }

    /// The **bytes** from the start of one row to the start of the next: a multiple of 512.
    pub fn pitch(&self) -> usize {
        self.pitch
    }

    /// The first value's address: see [`DeviceView::address`](super::DeviceView::address). It is a
    /// multiple of 512 unless columns are left out on the left.
    pub fn address(&self) -> u64 {
        self.bytes.address()
    }

    /// Which device the values are on.
    pub fn residency(&self) -> Residency {
        self.bytes.residency()
    }

    /// The owner, tag and sizes of the whole block. The rows' padding counts as requested.
    pub fn allocation(&self) -> Allocation {
        self.bytes.allocation()
    }

    /// The home stream: the one that the block was allocated on.
    pub fn stream(&self) -> &Arc<B::Stream> {
        self.bytes.stream()
    }

    /// A region of interest. It has the same pitch.
    ///
    /// # Panics
    ///
    /// If a range is out of bounds.
    pub fn region(
        &self,
        columns: impl RangeBounds<usize>,
        rows: impl RangeBounds<usize>,
    ) -> PitchedView<'_, T, B> {
        self.try_region(columns, rows).expect("the region is out of bounds")
    }

    /// A region of interest, unless a range is out of bounds.
    pub fn try_region(
        &self,
        columns: impl RangeBounds<usize>,
        rows: impl RangeBounds<usize>,
    ) -> Option<PitchedView<'_, T, B>> {
        let (columns, rows) = (within(columns, self.width)?, within(rows, self.height)?);
        let block = Held::Lent(&self.bytes.span.block);
        let mut region = PitchedView::new(block, columns.len(), rows.len(), self.pitch);
        let offset = rows.start * self.pitch + columns.start * size_of::<T>();
        let bytes = &mut region.bytes.view;
        (bytes.span.address, bytes.span.bytes) = (self.address() + offset as u64, bytes.len);
        Some(region)
    }

    /// As [`DeviceView::on`](super::DeviceView::on).
    pub fn on<'s>(&'s self, stream: &'s Arc<B::Stream>) -> OnStream<'s, B> {
        self.bytes.on(stream)
    }

    /// As [`DeviceView::read_on`](super::DeviceView::read_on).
    pub fn read_on<'s>(&'s self, stream: &'s Arc<B::Stream>) -> OnStream<'s, B> {
        self.bytes.read_on(stream)
    }

    /// Tells the pool that work on `stream` uses the block's address: see
    /// [`Block::record_stream`](crate::Block::record_stream).
    ///
    /// # Errors
    ///
    /// As for that method.
    pub fn record_stream(&self, stream: &Arc<B::Stream>) -> Result<()> {
        self.bytes.record_stream(stream)
    }
}

impl<'a, T, B> Deref for PitchedArray<'a, T, B> {
    type Target = PitchedView<'a, T, B>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.view
    }
}

impl<T, B> fmt::Debug for PitchedArray<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PitchedArray").field(&self.view).finish()
    }
}

impl<T, B> fmt::Debug for PitchedView<'_, T, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PitchedView")
            .field("address", &format_args!("{:#x}", self.bytes.span.address))
            .field("width", &self.width)
            .field("height", &self.height)
            .field("pitch", &self.pitch)
            .finish()
    }
}
