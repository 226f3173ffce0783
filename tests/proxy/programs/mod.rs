//! Real clients in front of the proxy, and real servers behind it.

mod curl;
mod servers;
