//! Embedding tables that give the same bits wherever their rows are, and whatever dies.
//!
//! ```
//! use shoal_embedding::{Optimizer, Settings};
//!
//! shoal_embedding::run(|world, tables| {
//!     let mut table = tables.open(Settings::new("items", 4, Optimizer::ADAGRAD), 0)?;
//!     table.rate = 0.1;
//!     for _step in world.version()..10 {
//!         let ids = [7, 1 << 60, 7];
//!         let rows = table.lookup(&ids, true)?;
//!         table.push(&ids, rows.floats())?; // The gradient of half their squares.
//!         table.step()?;
//!         world.checkpoint(&[])?;
//!     }
//!     assert_eq!(table.count()?, 2);
//!     Ok(())
//! })?;
//! # Ok::<(), shoal_collective::Error>(())
//! ```
//!
//! ```text
//! Table ─▶ tables ─▶ cache ─▶ remote ─ wire ─▶ server ─▶ store ─▶ disk
//!             ├─▶ device, a tier on the GPU before either
//!             └─────── with no servers, in every worker ──▶ store
//! ```

mod batch;
mod buffer;
mod cache;
mod catalog;
mod change;
mod device;
mod export;
mod found;
mod ledger;
mod remote;
mod rules;
mod server;
mod settings;
mod shards;
mod store;
mod table;
mod tables;
mod threads;
mod wire;

pub use batch::Bags;
pub use buffer::Buffer;
pub use device::{DeviceBags, DeviceQuery};
pub use export::export;
pub use server::serve;
pub use settings::{Init, Settings};
use shoal_collective::{Error, World};
pub use shoal_core::{Figure, Figures};
pub use shoal_tensor::Optimizer;
pub use table::{Query, Table};
pub use tables::Tables;

#[doc(hidden)]
pub mod fuzzing {
    pub use crate::server::fuzzing::conversation;
    pub use crate::tables::fuzzing::{replies, ticks};
}

/// Like [`World::init`], for a program that has tables.
pub fn init() -> Result<Option<(World, Tables)>, Error> {
    let tables = Tables::new()?;
    Ok(World::init_with(Some(tables.companion()))?.map(|world| (world, tables)))
}

/// Like [`shoal_collective::run`]. Whenever `train` is entered, the tables are as they were at the
/// world's last checkpoint.
pub fn run<T>(
    mut train: impl FnMut(&mut World, &Tables) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    init()?.map_or(Ok(None), |(mut world, tables)| world.run(|world| train(world, &tables)))
}
