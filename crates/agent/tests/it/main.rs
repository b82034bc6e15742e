mod config;
#[cfg(unix)]
mod delivery;
#[cfg(unix)]
mod journal;
#[cfg(unix)]
mod kubernetes;
mod model;
#[cfg(unix)]
mod moto;
mod node;
mod overload;
mod records;
mod rig;
#[cfg(unix)]
mod running;
mod windows;
