//! The built-in catalogue, and reading and writing catalogue files.

use joiner_catalog::{CatalogError, built_in, read, region_of_zone, regions, unpriced, write};

const ENTRY: &str = r#"{"name": "m5.large", "arch": "amd64", "vcpus": 2, "memory_mib": 8192, "max_enis": 3,
    "ipv4_per_eni": 10, "gpu_name": null, "zones": ["eu-west-1a"], "on_demand": 0.107, "spot": {}}"#;

#[test]
fn every_region_has_priced_types_in_its_own_zones_and_says_whose_prices_they_are() {
    for region in regions() {
        let catalog = built_in(&region).unwrap();
        assert!(catalog.types.len() > 50, "{region}");
        assert!(
            catalog
                .types
                .iter()
                .all(|entry| entry.on_demand > 0.0 && !entry.zones.is_empty())
        );
        assert!(
            catalog
                .zone_ids
                .keys()
                .all(|zone| region_of_zone(zone) == Some(&region))
        );
        assert_eq!(
            catalog.caveats[0]
                .to_string()
                .contains(&format!("for those of {region}")),
            region != "us-east-1"
        );
        let left_out = unpriced(&region);
        assert!(
            catalog
                .types
                .iter()
                .all(|entry| !left_out.contains(&entry.name.as_str()))
        );
    }
    assert!(matches!(
        built_in("mars-1"),
        Err(CatalogError::UnknownRegion { .. })
    ));
}

#[test]
fn a_zone_names_its_region() {
    let zones = ["us-gov-west-1a", "us-west-2-lax-1a", "us-east-1", "a"];
    assert_eq!(
        zones.map(region_of_zone),
        [Some("us-gov-west-1"), Some("us-west-2"), None, None]
    );
}

#[test]
fn a_saved_catalogue_reads_back_the_same() {
    let catalog = built_in("ca-west-1").unwrap();
    assert_eq!(read(write(&catalog).as_bytes()), Ok(catalog));
}

#[test]
fn a_bare_array_reads_the_same_however_it_was_saved() {
    let text = format!("[{ENTRY}]");
    let plain = read(text.as_bytes()).unwrap();
    assert_eq!((plain.region.as_str(), plain.types.len()), ("eu-west-1", 1));
    let marked = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    let wide: Vec<_> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(
        [read(marked.as_bytes()), read(&wide)],
        [Ok(plain.clone()), Ok(plain)]
    );
}

#[test]
fn a_bad_file_is_told_what_is_wrong_and_where() {
    for (text, message) in [
        (
            format!("[{}]", ENTRY.replace("0.107", "\"cheap\"")),
            "[0].on_demand: invalid type: string \"cheap\", expected f64 at line 2",
        ),
        (
            format!("[{}]", ENTRY.replace("0.107", "-1")),
            "entry 0 (m5.large): on_demand and spot prices",
        ),
        (
            format!("[{}]", ENTRY.replace("amd64", "x86_64")),
            "arch must be amd64 or arm64",
        ),
        (
            format!("[{ENTRY}, {ENTRY}]"),
            "entry 1 (m5.large): name is listed twice",
        ),
        (
            r#"{"apiVersion": "joiner.sh/v9", "kind": "Catalog"}"#.to_owned(),
            "this is a Catalog of joiner.sh/v9",
        ),
        ("[]".to_owned(), "no instance type"),
        ("[".repeat(100_000), "not a JSON catalogue"),
        (String::new(), "not a JSON catalogue"),
    ] {
        let error = read(text.as_bytes()).unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}
