mod describe;
mod plan;
mod render;

use joiner_aws_infra::{Description, Options, Site};

const ACCOUNT: &str = "012345678901";

fn described(cluster: &str, region: &str, options: Options) -> Description {
    joiner_aws_infra::describe(Site::new(cluster, region, ACCOUNT).unwrap(), options).unwrap()
}

fn demo() -> Description {
    described("demo", "us-east-1", Options::default())
}
