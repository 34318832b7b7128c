//! The entry points. Their names and signatures are those of `cuda.h`, with every handle a `usize`.
#![allow(non_snake_case)]

mod captures;
mod contexts;
mod controls;
mod copies;
mod devices;
mod events;
mod graphs;
mod launches;
mod lookup;
mod pages;
mod pools;
mod segments;
mod streams;
