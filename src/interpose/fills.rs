//! `cuMemset` and its kin. The driver refuses one that runs from one mapped host page into the next.

use super::abi::{Answer, Call, Status, answer};
use super::library::api;
use super::{copies, index};
use crate::backend::cuda::Handle;
use crate::policy::BASE_PAGE;
use crate::residency::Residency;

/// Rows of `width` elements, each of the size of `T`.
pub(super) struct Fill<T> {
    pub to: usize,
    pub pitch: usize,
    pub value: T,
    pub width: usize,
    pub height: usize,
}

pub(super) fn line<T>(to: usize, value: T, width: usize) -> Fill<T> {
    Fill { to, pitch: 0, value, width, height: 1 }
}

/// With no stream it is a blocking form, which waits where the memory is the host's.
pub(super) fn fill<T: Copy + Into<u32>>(
    call: &Call<impl Fn() -> Status>,
    fill: Fill<T>,
    stream: Option<Handle>,
) -> Answer {
    let Fill { to, pitch, value, width, height } = fill;
    copies::name([to]);
    let (size, value) = (size_of::<T>(), value.into());
    let row = width.checked_mul(size).filter(|&row| height == 1 || row <= pitch)?;
    let end = pitch.checked_mul(height.checked_sub(1)?)?.checked_add(row)?.checked_add(to)?;
    (end > (to + 1).next_multiple_of(BASE_PAGE) && to % size == 0).then_some(())?;
    index::store_of(to)
        .filter(|it| it.shared().residency == Residency::Pinned && it.heap().holds(end - 1))?;

    let (api, on) = (api()?, call.stream(stream.unwrap_or(0)));
    let (row, height) = if row == pitch { (end - to, 1) } else { (row, height) };
    let mut pieces = (0..height).map(|y| to + y * pitch).flat_map(|start| {
        let next = |&at: &usize| Some((at + 1).next_multiple_of(BASE_PAGE));
        let starts =
            std::iter::successors(Some(start), next).take_while(move |&at| at < start + row);
        starts.map(move |at| {
            (at, ((at + 1).next_multiple_of(BASE_PAGE).min(start + row) - at) / size)
        })
    });
    // SAFETY: the pieces are those of the program's own call, on its stream.
    let queued = pieces.try_for_each(|(at, count)| unsafe {
        match size {
            1 => api.cuMemsetD8Async(at, value as u8, count, on),
            2 => api.cuMemsetD16Async(at, value as u16, count, on),
            _ => api.cuMemsetD32Async(at, value, count, on),
        }
    });
    // SAFETY: it is a default stream.
    let wait = || if stream.is_none() { unsafe { api.cuStreamSynchronize(on) } } else { Ok(()) };
    answer(queued.and_then(|()| wait()))
}
