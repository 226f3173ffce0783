//! What happens at each limit.

#[cfg(target_os = "linux")]
mod batches;
#[cfg(target_os = "linux")]
mod connections;
#[cfg(target_os = "linux")]
mod exhaustion;
mod hostile;
#[cfg(target_os = "linux")]
mod memory;
mod messages;
mod operators;
mod shapes;
mod streams;
mod uploads;
