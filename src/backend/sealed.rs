//! What a backend and its streams must provide, and programs cannot call.

use std::sync::Arc;

use super::Driver;
pub(crate) use super::stream::Stream;

pub(crate) trait Backend {
    fn driver(&self) -> Arc<dyn Driver>;
}
