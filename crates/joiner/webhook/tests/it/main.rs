mod injection;
mod server;
mod site;
mod skips;
mod support;
mod workloads;
