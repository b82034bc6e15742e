//! Tests of the desired resources, of the plans that reach them, and of the templates.

mod describe;
mod plan;
mod render;

use joiner_aws_infra::{ClusterLocation, DesiredState, Options};

const ACCOUNT: &str = "012345678901";

fn described(cluster: &str, region: &str, options: Options) -> DesiredState {
    joiner_aws_infra::describe(
        ClusterLocation::new(cluster, region, ACCOUNT).unwrap(),
        options,
    )
    .unwrap()
}

fn demo() -> DesiredState {
    described("demo", "us-east-1", Options::default())
}
