//! Every AWS call that Joiner makes.
