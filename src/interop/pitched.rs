//! Pitched rows as a kernel's argument.

use cudarc::driver::{LaunchArgs, PushKernelArg};

use crate::buffer::{PitchedArray, PitchedView};

// SAFETY: it pushes what the rows' bytes do: one device address, alive until the launch.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b PitchedView<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, view: &'b PitchedView<'_, T>) -> &mut Self {
        self.arg(&view.bytes)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b PitchedArray<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, array: &'b PitchedArray<'_, T>) -> &mut Self {
        self.arg(&array.view)
    }
}

// SAFETY: as above.
unsafe impl<'a, 'b: 'a, T> PushKernelArg<&'b mut PitchedArray<'_, T>> for LaunchArgs<'a> {
    fn arg(&mut self, array: &'b mut PitchedArray<'_, T>) -> &mut Self {
        self.arg(&mut array.view.bytes)
    }
}
