//! `joiner catalog`, and plans from the account's own catalogue.

use crate::support::{Ran, joiner, run};

fn catalog(args: &[&str]) -> Ran {
    run(joiner(&["catalog"]).args(args), "")
}

fn names(args: &[&str]) -> Vec<String> {
    let listing = catalog(&[args, &["-o", "json"]].concat()).json();
    listing["types"]
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["name"].as_str().unwrap().to_owned())
        .collect()
}

#[test]
fn filters_narrow_the_list_and_the_cheapest_leads() {
    assert_eq!(
        names(&["m5", "c5.*", "--max-cpu=2"]),
        ["c5.large", "m5.large"]
    );
    assert_eq!(
        names(&[
            "m6[ga]",
            "--arch=arm64",
            "--min-memory=8Gi",
            "--max-memory=16Gi"
        ]),
        ["m6g.large", "m6g.xlarge"]
    );
    assert_eq!(
        names(&["g4dn", "--min-gpus=4", "--max-price=4"]),
        ["g4dn.12xlarge"]
    );
    let table = catalog(&["m5.large", "--region=eu-west-1", "--zone=eu-west-1a"]);
    let row: Vec<_> = table
        .stdout
        .lines()
        .nth(1)
        .unwrap()
        .split_whitespace()
        .collect();
    assert_eq!(
        row,
        [
            "m5.large", "amd64", "2", "8Gi", "-", "0.0960", "0.0960", "1"
        ]
    );
    assert!(
        table.code == 0 && table.stderr.contains("us-east-1's"),
        "{table:#?}"
    );
}

#[test]
fn no_match_is_a_finding_and_a_bad_filter_is_bad_usage() {
    for (args, code, text) in [
        (&["zz9"][..], 1, "no instance type of us-east-1 matches"),
        (&["--min-memory=16"], 2, "such as 16Gi"),
        (&["--max-price=NaN"], 2, "such as 0.25"),
        (&["m5["], 2, "m5["),
        (
            &[&("{a,".repeat(250) + &"}".repeat(250))],
            2,
            "invalid value",
        ),
        (&[&"{".repeat(2000)], 2, "at most 1024 characters"),
        (&["--windows"], 2, "no Windows prices"),
        (
            &["--save=/no/such/folder/file"],
            2,
            "cannot write /no/such/folder/file",
        ),
    ] {
        let ran = catalog(args);
        assert!(
            ran.code == code && ran.stderr.contains(text),
            "{args:?}: {ran:#?}"
        );
    }
}

#[test]
fn a_saved_catalogue_reads_back_and_an_empty_one_overwrites_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("saved.json").display().to_string();
    assert_eq!(
        catalog(&["c6a", "--region=eu-west-1", "--save", &path]).code,
        0
    );
    assert_eq!(catalog(&["zz9", "--save", &path]).code, 1);
    assert_eq!(
        catalog(&["--catalog", &path, "-ojson"]).json(),
        catalog(&["c6a", "--region=eu-west-1", "-ojson"]).json()
    );
}

#[cfg(feature = "aws")]
#[test]
fn the_accounts_own_prices_serve_listings_and_plans() {
    let strict = joiner_testbed::aws::StrictAws::alone("eu-west-1");
    strict.set_rate_factor(10.0);
    let on_account = |args: &[&str], stdin: &str| {
        let variables = [
            ("AWS_ENDPOINT_URL", strict.endpoint()),
            ("AWS_REGION", "eu-west-1".into()),
        ];
        run(joiner(args).arg("--from-account").envs(variables), stdin)
    };
    let windows = on_account(&["catalog", "m5.large", "m6g", "--windows", "-ojson"], "").json();
    assert_eq!(
        (
            windows["types"].as_array().unwrap().len(),
            windows["types"][0]["onDemand"].as_f64()
        ),
        (1, Some(0.2))
    );

    let workload = crate::running::deployment("web", 1, "1", "1Gi").to_string();
    let plan = on_account(&["plan", "-f-", "-ojson"], &workload).json();
    assert_eq!(
        (
            plan["nodes"][0]["instanceType"].as_str(),
            plan["hourlyCost"].as_f64()
        ),
        (Some("c5.large"), Some(0.08))
    );
    assert!(
        plan["nodes"][0]["zone"]
            .as_str()
            .unwrap()
            .starts_with("eu-west-1")
    );

    strict.deny("ec2:DescribeInstanceTypes");
    let denied = on_account(&["catalog"], "");
    assert!(
        denied.code == 3 && denied.stderr.contains("ec2:DescribeInstanceTypes"),
        "{denied:#?}"
    );
    let nowhere = catalog(&["--from-account"]);
    assert!(
        nowhere.code == 2 && nowhere.stderr.contains("AWS_REGION"),
        "{nowhere:#?}"
    );
}
