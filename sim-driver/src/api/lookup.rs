//! What a program can ask before the driver has started: entry points by name, and the errors' texts.

use std::ffi::{c_char, c_void};
use std::ptr::null;

use super::{
    captures, contexts, controls, copies, devices, events, fills, graphs, ipc, launches, pages,
    pointers, pools, segments, streams,
};
use crate::abi::{Entry, Out, Text, entry_points};
use crate::status::{INVALID_VALUE, NOT_FOUND, Status};

/// CUDA 13.0, as `CUDA_VERSION` writes it.
const VERSION: i32 = 13000;

const CHAPTERS: &[&[Entry]] = &[
    ENTRIES,
    captures::ENTRIES,
    contexts::ENTRIES,
    controls::ENTRIES,
    copies::ENTRIES,
    devices::ENTRIES,
    events::ENTRIES,
    fills::ENTRIES,
    graphs::ENTRIES,
    ipc::ENTRIES,
    launches::ENTRIES,
    pages::ENTRIES,
    pointers::ENTRIES,
    pools::ENTRIES,
    segments::ENTRIES,
    streams::ENTRIES,
];

/// The CUDA version from which a call's plain name means this form, where an older form is here too.
const SINCE: &[(&str, i32)] = &[
    ("cuCtxCreate_v3", 11040),
    ("cuCtxCreate_v4", 12050),
    ("cuCtxGetDevice_v2", 13000),
    ("cuCtxSynchronize_v2", 13000),
    ("cuEventElapsedTime_v2", 12080),
    ("cuGetProcAddress_v2", 12000),
    ("cuStreamGetCaptureInfo_v2", 11030),
    ("cuStreamGetCaptureInfo_v3", 12030),
    ("cuStreamGetCtx_v2", 12050),
];

fn find(name: &str, version: i32, flags: u64) -> Option<*const c_void> {
    const PER_THREAD_DEFAULT_STREAM: u64 = 2;
    let suffixes: &[_] =
        if flags & PER_THREAD_DEFAULT_STREAM == 0 { &[""] } else { &["_ptsz", "_ptds", ""] };
    let forms = ["_v4", "_v3", "_v2", ""].map(|form| format!("{name}{form}"));
    let is_too_new = |form| SINCE.iter().any(|&(name, since)| name == form && since > version);
    let known = forms.iter().filter(|&form| !is_too_new(form));
    let mut names = known.flat_map(|form| suffixes.iter().map(move |end| format!("{form}{end}")));
    names.find_map(|name| {
        CHAPTERS.iter().copied().flatten().find(|entry| entry.0 == name).map(|entry| entry.1)
    })
}

entry_points! {
    fn cuDriverGetVersion(version: Out<i32>) {
        version.set(VERSION)
    }

    fn cuGetProcAddress(name: Text, address: Out<*const c_void>, version: i32, flags: u64) {
        address.set(find(name.get()?, version, flags).ok_or(NOT_FOUND)?)
    }

    /// Unlike the first form, it succeeds for an unknown name, and gives a null pointer.
    fn cuGetProcAddress_v2(
        name: Text, address: Out<*const c_void>, version: i32, flags: u64, is_missing: Out<u32>,
    ) {
        let found = find(name.get()?, version, flags);
        is_missing.offer(found.is_none().into());
        address.set(found.unwrap_or(null()))
    }

    fn cuGetErrorName(status: Status, name: Out<*const c_char>) {
        name.set(status.texts().ok_or(INVALID_VALUE)?[0].as_ptr())
    }

    fn cuGetErrorString(status: Status, text: Out<*const c_char>) {
        text.set(status.texts().ok_or(INVALID_VALUE)?[1].as_ptr())
    }
}
