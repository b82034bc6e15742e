//! The planner's plans, each judged by `verify`.

mod cases;
mod optimum;
mod prices;
mod random;
mod reasons;
mod rules;
mod support;
