//! The configurations that the docs and `examples/` offer.

mod courier;
mod freight;
mod page;
