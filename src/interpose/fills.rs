//! `cuMemset` and its kin. The driver refuses one that runs from one mapped host page into the next.

use std::iter::successors;

use super::abi::{Answer, Call, Pointer, Status, answer};
use super::library::api;
use super::{copies, index};
use crate::backend::cuda::{Fill, Handle};
use crate::policy::BASE_PAGE;
use crate::residency::Residency;

pub(super) fn rows<T: Into<u32>>(
    to: usize,
    pitch: usize,
    value: T,
    width: usize,
    height: usize,
) -> Fill {
    Fill { to, pitch, value: value.into(), element: size_of::<T>() as u32, width, height }
}

pub(super) fn line<T: Into<u32>>(to: usize, value: T, width: usize) -> Fill {
    rows(to, 0, value, width, 1)
}

/// Lines that each lie in one page. `None` if the driver can have the fill as it is.
fn split(fill: Fill) -> Option<impl Iterator<Item = Fill>> {
    let Fill { to, pitch, element, width, height, .. } = fill;
    copies::name([to]);
    let (size, page_end) = (element as usize, |at: usize| (at / BASE_PAGE + 1) * BASE_PAGE);
    let row = width.checked_mul(size).filter(|&row| row > 0 && (height == 1 || row <= pitch))?;
    let end = pitch.checked_mul(height.checked_sub(1)?)?.checked_add(row)?.checked_add(to)?;
    (to / BASE_PAGE != (end - 1) / BASE_PAGE && to % size == 0).then_some(())?;
    index::store_of(to)
        .filter(|it| it.shared().residency == Residency::Pinned && it.heap().holds(end - 1))?;

    let (row, height) = if row == pitch { (end - to, 1) } else { (row, height) };
    Some((0..height).map(move |y| to + y * pitch).flat_map(move |start| {
        let starts =
            successors(Some(start), move |&at| Some(page_end(at)).filter(|&it| it < start + row));
        starts.map(move |to| Fill {
            to,
            width: (page_end(to).min(start + row) - to) / size,
            height: 1,
            ..fill
        })
    }))
}

/// With no stream it is a blocking form, which waits where the memory is the host's.
pub(super) fn fill(call: &Call<impl Fn() -> Status>, fill: Fill, stream: Option<Handle>) -> Answer {
    let (mut lines, api, on) = (split(fill)?, api()?, call.stream(stream.unwrap_or(0)));
    // SAFETY: the lines are those of the program's own call, on its stream.
    let queued = lines.try_for_each(|Fill { to, value, element, width, .. }| unsafe {
        match element {
            1 => api.cuMemsetD8Async(to, value as u8, width, on),
            2 => api.cuMemsetD16Async(to, value as u16, width, on),
            _ => api.cuMemsetD32Async(to, value, width, on),
        }
    });
    // SAFETY: it is a default stream.
    let wait = || if stream.is_none() { unsafe { api.cuStreamSynchronize(on) } } else { Ok(()) };
    answer(queued.and_then(|()| wait()))
}

/// The one node that the program gets is a child graph, with a node for each line.
pub(super) fn add_node(
    out: Pointer<Handle>,
    graph: Handle,
    (dependencies, count): (usize, usize),
    fill: Pointer<Fill>,
    context: Handle,
) -> Answer {
    let (mut lines, api, mut child, mut node) = (split(fill.get()?)?, api()?, 0, 0);
    out.present()?;
    // SAFETY: the lines and the other arguments are the program's own. The driver copies the child.
    let mut add = || unsafe {
        api.cuGraphCreate(&mut child, 0)?;
        let filled = lines
            .try_for_each(|line| api.cuGraphAddMemsetNode(&mut 0, child, 0, 0, &line, context));
        let added = filled.and_then(|()| {
            api.cuGraphAddChildGraphNode(&mut node, graph, dependencies, count, child)
        });
        added.and(api.cuGraphDestroy(child))
    };
    answer(add().map(|()| out.set(node)))
}
