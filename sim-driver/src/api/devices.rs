//! Starting the driver, and what its devices are.

use std::env;
use std::path::Path;
use std::sync::LazyLock;

use stratapool::Residency;

use crate::abi::{Out, entry_points};
use crate::driver::{self, CAPACITY, device_of, driver};
use crate::status::{INVALID_VALUE, NO_DEVICE, Status, complain, require};
use crate::{process, progress};

const DEVICES: usize = 2;

fn start() -> Status {
    if let Ok(code) = env::var("SIM_DRIVER_INIT_RESULT") {
        return Status(code.parse().expect("SIM_DRIVER_INIT_RESULT is a CUresult"));
    }
    // Cargo puts its target folder first on the search path, so this library can load by accident.
    if Path::new("/dev/nvidiactl").exists() && env::var_os("SIM_DRIVER").is_none() {
        complain("this program runs on a simulated GPU, although the machine has a real one");
    }
    // As for the real driver, the list ends at the first entry that names no device.
    let is_device = |entry: &&str| entry.parse().is_ok_and(|ordinal: usize| ordinal < DEVICES);
    let count = env::var("CUDA_VISIBLE_DEVICES")
        .map_or(DEVICES, |list| list.split(',').take_while(is_device).count().min(DEVICES));
    if count == 0 {
        return NO_DEVICE;
    }
    process::watch();
    let device_bytes = env::var("SIM_DRIVER_DEVICE_MIB").map_or(CAPACITY, |text| {
        CAPACITY.min(text.parse::<usize>().expect("SIM_DRIVER_DEVICE_MIB is a number") << 20)
    });
    driver::start(count, device_bytes);
    progress::run_in_background();
    Status(0)
}

/// With `SIM_DRIVER_NO_PEERS` set, no device can be a peer of another.
pub fn allows_peers() -> bool {
    env::var_os("SIM_DRIVER_NO_PEERS").is_none()
}

/// An H200's values, by `CUdevice_attribute`. A feature that is not listed is absent.
fn attribute(which: u32) -> i32 {
    match which {
        1 => 1024,      // MAX_THREADS_PER_BLOCK
        10 => 32,       // WARP_SIZE
        11 => i32::MAX, // MAX_PITCH
        14 => 512,      // TEXTURE_ALIGNMENT
        16 => 132,      // MULTIPROCESSOR_COUNT
        19 => 1,        // CAN_MAP_HOST_MEMORY
        41 => 1,        // UNIFIED_ADDRESSING
        51 => 32,       // TEXTURE_PITCH_ALIGNMENT
        75 => 9,        // COMPUTE_CAPABILITY_MAJOR
        83 => 1,        // MANAGED_MEMORY
        91 => 1,        // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
        99 => 1,        // HOST_REGISTER_SUPPORTED
        102 => 1,       // VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
        103 => 1,       // HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED
        115 => 1,       // MEMORY_POOLS_SUPPORTED
        134 => -1,      // HOST_NUMA_ID
        _ => 0,
    }
}

entry_points! {
    fn cuInit(flags: u32) {
        static STARTED: LazyLock<Status> = LazyLock::new(start);
        process::check_callable()?;
        require(flags == 0, INVALID_VALUE)?;
        require(*STARTED == Status(0), *STARTED)
    }

    fn cuDeviceGetCount(count: Out<i32>) {
        count.set(driver()?.devices.len() as i32)
    }

    fn cuDeviceGet(device: Out<i32>, ordinal: i32) {
        driver()?.device(ordinal)?;
        device.set(ordinal)
    }

    fn cuDeviceGetName(name: *mut u8, room: i32, device: i32) {
        driver()?.device(device)?;
        require(!name.is_null() && room > 0, INVALID_VALUE)?;
        let text = b"Simulated GPU".iter().take(room as usize - 1).chain(&[0]);
        // SAFETY: the caller passes `room` bytes.
        text.enumerate().for_each(|(at, &byte)| unsafe { name.add(at).write(byte) });
        Ok(())
    }

    fn cuDeviceGetAttribute(value: Out<i32>, which: u32, device: i32) {
        driver()?.device(device)?;
        value.set(attribute(which))
    }

    fn cuDeviceTotalMem_v2(bytes: Out<usize>, device: i32) {
        let mut driver = driver()?;
        driver.device(device)?;
        bytes.set(driver.device_bytes)
    }

    fn cuDeviceCanAccessPeer(possible: Out<i32>, device: i32, peer: i32) {
        let mut driver = driver()?;
        driver.device(device)?;
        driver.device(peer)?;
        possible.set((device != peer && allows_peers()).into())
    }

    fn cuMemGetInfo_v2(free: Out<usize>, total: Out<usize>) {
        let mut driver = driver()?;
        let ordinal = device_of(driver.context()?);
        free.offer(CAPACITY - driver.machine.table().held(Residency::Device { ordinal }));
        total.offer(driver.device_bytes);
        Ok(())
    }
}
