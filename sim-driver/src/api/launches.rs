//! Modules, kernel launches and host functions.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use stratapool::__sim::Work;

use crate::abi::{Out, Text, entry_points};
use crate::driver::driver;
use crate::kernels::{Arguments, KERNELS};
use crate::objects::{Function, Module};
use crate::status::*;
use crate::thread::Callback;

/// It runs on a thread of its own, as on a GPU, so that it can block its stream and nothing else.
fn host_function(callback: Callback) -> Work {
    let running: Mutex<Option<JoinHandle<()>>> = Mutex::new(None);
    Work::Spin(Arc::new(move |_| {
        let mut running = running.lock().unwrap();
        running.get_or_insert_with(|| std::thread::spawn(move || callback.call()));
        running.take_if(|thread| thread.is_finished()).is_some_and(|thread| thread.join().is_ok())
    }))
}

entry_points! {
    fn cuModuleLoadData(loaded: Out<usize>, image: Text) {
        let mut driver = driver()?;
        let context = driver.context()?;
        let ptx = image.get().ok().filter(|text| text.contains(".version")).ok_or(INVALID_IMAGE)?;
        loaded.set(driver.modules.add(Module { context, ptx: ptx.into() }))
    }

    fn cuModuleUnload(module: usize) {
        driver()?.modules.remove(module).map(drop)
    }

    fn cuModuleGetFunction(found: Out<usize>, module: usize, name: Text) {
        let (mut driver, name) = (driver()?, name.get()?);
        require(driver.modules.get(module)?.ptx.contains(&format!(".entry {name}(")), NOT_FOUND)?;
        let Some(kernel) = KERNELS.iter().position(|kernel| kernel.0 == name) else {
            complain(format_args!("the kernel `{name}` is not in sim-driver/src/kernels"));
            return Err(NOT_SUPPORTED.into());
        };
        found.set(driver.functions.add(Function { module, kernel }))
    }

    fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: usize, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32,
        block_z: u32, _shared_bytes: u32, stream: usize, arguments: Arguments, packed: usize,
    ) {
        let (mut driver, mut arguments) = (driver()?, arguments);
        let stream = driver.stream(stream)?;
        let Function { module, kernel } = *driver.functions.get(function)?;
        let context = driver.modules.get(module)?.context;
        forbid(context != stream.context, "a kernel was launched in another context")?;
        require(packed == 0, NOT_SUPPORTED)?;
        let is_empty = [grid_x, grid_y, grid_z, block_x, block_y, block_z].contains(&0);
        require(!is_empty && !arguments.is_null(), INVALID_VALUE)?;
        let mut work = KERNELS[kernel].1(&mut arguments).into_iter();
        work.try_for_each(|work| driver.submit(stream, Some(work)).map(drop))
    }

    fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(
        stream: usize, function: Option<extern "C" fn(usize)>, data: usize,
    ) {
        let mut driver = driver()?;
        let stream = driver.stream(stream)?;
        let work = host_function(Callback(function.ok_or(INVALID_VALUE)?, data));
        driver.submit(stream, Some(work)).map(drop)
    }
}
