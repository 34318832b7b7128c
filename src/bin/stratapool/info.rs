//! `stratapool info`.

use std::collections::BTreeMap;
use std::fmt;
use std::process::ExitCode;

use bytesize::ByteSize;
use serde::Serialize;
use stratapool::cudarc::driver::sys;
use stratapool::{Backend, Cuda, Error, HeapInfo, Pool, Result, Sim};

use crate::console;
use crate::failure::Failure;

#[derive(clap::Args)]
pub struct Args {
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

/// Scripts read these names, and `docs/traces.md` defines each.
#[derive(Serialize)]
struct Info {
    version: &'static str,
    /// The newest CUDA that the driver supports.
    driver_version: Option<String>,
    why_no_gpu: Option<String>,
    devices: Vec<Device>,
    variables: BTreeMap<String, String>,
}

#[derive(Serialize)]
struct Device {
    ordinal: usize,
    #[serde(flatten)]
    card: Option<Card>,
    error: Option<String>,
}

#[derive(Serialize)]
struct Card {
    name: String,
    compute_capability: String,
    total_bytes: usize,
    free_bytes: usize,
    heaps: Vec<HeapInfo>,
}

/// The library's variables that are set.
pub fn variables() -> BTreeMap<String, String> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    let all = std::env::vars_os().map(|(name, value)| (text(name), text(value)));
    all.filter(|(name, _)| name.starts_with("STRATAPOOL_") || name == "CUDA_VISIBLE_DEVICES")
        .collect()
}

pub fn run(args: &Args, variables: BTreeMap<String, String>) -> Result<ExitCode, Failure> {
    // A variable that no pool would accept is an error, with or without a GPU.
    Pool::builder().with_env().build(Sim::new())?;
    let (count, why_no_gpu) = match Cuda::open(usize::MAX) {
        Err(Error::NoDevice { count: 0, .. }) => {
            (0, Some("no CUDA device: the driver sees none".into()))
        }
        Err(Error::NoDevice { count, .. }) => (count, None),
        other => (0, other.err().map(|error| error.to_string())),
    };
    let devices: Vec<Device> = (0..count).map(Device::examine).collect();
    // cudarc panics if it cannot load the driver, and an opened device shows that it can.
    let is_loaded = devices.iter().any(|device| device.card.is_some());
    let driver_version = is_loaded.then(driver_version).flatten();
    let version = env!("CARGO_PKG_VERSION");
    console::print_as(
        args.json,
        &Info { version, driver_version, why_no_gpu, devices, variables },
    )?;
    Ok(ExitCode::SUCCESS)
}

fn driver_version() -> Option<String> {
    let mut version = 0;
    // SAFETY: it only writes the number.
    unsafe { sys::cuDriverGetVersion(&mut version) }.result().ok()?;
    Some(format!("{}.{}", version / 1000, version % 1000 / 10))
}

impl Device {
    /// One GPU that is full or taken does not hide the others.
    fn examine(ordinal: usize) -> Self {
        match Cuda::open(ordinal).and_then(Card::of) {
            Ok(card) => Self { ordinal, card: Some(card), error: None },
            Err(error) => Self { ordinal, card: None, error: Some(error.to_string()) },
        }
    }
}

impl Card {
    fn of(cuda: Cuda) -> Result<Self> {
        let context = cuda.context();
        context.bind_to_thread()?;
        let (major, minor) = context.compute_capability()?;
        let (free_bytes, total_bytes) = context.mem_get_info()?;
        let (name, compute_capability) = (context.name()?, format!("{major}.{minor}"));
        Ok(Self { name, compute_capability, total_bytes, free_bytes, heaps: heaps(cuda)? })
    }
}

/// What a global pool would get.
fn heaps(backend: impl Backend) -> Result<Vec<HeapInfo>> {
    Pool::builder().with_env().build(backend)?.heaps()
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stratapool {}", self.version)?;
        if let Some(version) = &self.driver_version {
            write!(f, "\ndriver for CUDA {version}")?;
        }
        if let Some(why) = &self.why_no_gpu {
            write!(
                f,
                "\n{why}\nPageable memory, CPU workers, Sim, replay and report work without a GPU."
            )?;
        }
        self.devices.iter().try_for_each(|device| write!(f, "\n\n{device}"))?;
        if !self.variables.is_empty() {
            f.write_str("\n")?;
        }
        self.variables.iter().try_for_each(|(name, value)| write!(f, "\n{name}={value:?}"))
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}: ", self.ordinal)?;
        let Some(Card { name, compute_capability, total_bytes, free_bytes, heaps }) = &self.card
        else {
            return write!(f, "cannot be used: {}", self.error.as_deref().unwrap_or_default());
        };
        let [free, total] = [free_bytes, total_bytes].map(|&bytes| ByteSize(bytes as u64));
        write!(f, "{name}, compute capability {compute_capability}, {free} free of {total}")?;
        heaps.iter().try_for_each(|heap| write!(f, "\n  {heap}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_device_shows_its_heaps_or_its_error() {
        let card = Card {
            name: "Sim".into(),
            compute_capability: "9.0".into(),
            total_bytes: 16 << 30,
            free_bytes: 15 << 30,
            heaps: heaps(Sim::with_memory(16 << 30)).unwrap(),
        };
        let working = Device { ordinal: 0, card: Some(card), error: None };
        let text = working.to_string();
        assert!(text.contains("15.0 GiB free of 16.0 GiB\n  device 0: pages of "), "{text}");
        assert_eq!(serde_json::to_value(working).unwrap()["heaps"][1]["mode"], "pages");
        let taken = Device { ordinal: 1, card: None, error: Some("busy".into()) };
        assert_eq!(taken.to_string(), "GPU 1: cannot be used: busy");
    }
}
