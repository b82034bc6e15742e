//! The AWS resources that Joiner needs, as data.
