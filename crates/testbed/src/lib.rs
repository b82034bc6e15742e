//! Starts the real control plane, moto and the strict stand-ins for tests.
