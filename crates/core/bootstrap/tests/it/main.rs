//! Runs the boot log shipper under the real bash and PowerShell, on synthetic logs.

use joiner_aws_infra::{ClusterLocation, InfraResource, Options, describe};
use joiner_bootstrap::{BootLogs, Cluster, MAX_BYTES, has_boot_logs, render};
use joiner_model::{ImageFamily, NodeClass, SignedDuration};
use joiner_testbed::aws::{Access, allows};
use joiner_testbed::boot::BootingInstance;
use joiner_testbed::cloudwatch::CloudWatch;
use joiner_testbed::until;
use mail_parser::{MessageParser, MimeHeaders};

const GROUP: &str = "/aws/containerinsights/demo.example.com/boot";
const INSTANCE: &str = "i-0123456789abcdef0";
const REFUSED: &str =
    r#"E0101 10:00:07.1 1 kubelet_node_status.go:96] "Unable to register node" err="Unauthorized""#;
const FAMILIES: [ImageFamily; 4] = [
    ImageFamily::Al2023,
    ImageFamily::Al2,
    ImageFamily::Bottlerocket,
    ImageFamily::Windows2022,
];

fn user_data(family: ImageFamily, own: &str, settings: &[(&str, &str)]) -> String {
    let mut class = NodeClass::default();
    class.spec.ami_family = Some(family);
    class.spec.user_data = Some(own.to_owned());
    class.annotations.extend(
        settings
            .iter()
            .map(|(key, value)| (format!("joiner.sh/{key}"), (*value).to_owned())),
    );
    let cluster = Cluster {
        name: "demo.example.com".into(),
        endpoint: "https://api.example.com".into(),
        ca_bundle: Some("Q0EK".repeat(370)),
        service_cidr: Some("10.100.0.0/16".into()),
        dns_ip: None,
    };
    render(&class, &cluster, &Default::default()).unwrap()
}

fn with_logs(family: ImageFamily, own: &str) -> String {
    user_data(
        family,
        own,
        &[("boot-logs", "true"), ("boot-logs-for", "3m")],
    )
}

/// Runs the first part of the user data as a launch agent would. That part must end while the
/// shipper goes on.
fn boot(windows: bool, user_data: &str, cloudwatch: &CloudWatch) -> BootingInstance {
    let machine = BootingInstance::new(windows, INSTANCE, &cloudwatch.endpoint());
    let script = if windows {
        user_data
            .trim()
            .strip_prefix("<powershell>")
            .unwrap()
            .strip_suffix("</powershell>")
            .unwrap()
            .to_owned()
    } else {
        let archive = MessageParser::default().parse(user_data).unwrap();
        assert!(archive.parts[1].is_content_type("text", "cloud-boothook"));
        format!(
            "set -euo pipefail\n{}\necho bootstrapped",
            archive.parts[1].text_contents().unwrap()
        )
    };
    let output = machine.run(&script);
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into_owned());
    assert_eq!(
        (output.status.code(), &*stdout, &*stderr),
        (Some(0), "bootstrapped\n", "")
    );
    machine
}

fn family(windows: bool) -> ImageFamily {
    if windows {
        ImageFamily::Windows2022
    } else {
        ImageFamily::Al2023
    }
}

fn shipped(cloudwatch: &CloudWatch, source: &str) -> Vec<String> {
    let service = cloudwatch.service();
    let events = service
        .groups
        .get(GROUP)
        .and_then(|group| group.streams.get(INSTANCE))
        .into_iter()
        .flatten();
    events
        .filter_map(|event| {
            Some(
                event
                    .message
                    .strip_prefix(&format!("[{source}] "))?
                    .to_owned(),
            )
        })
        .collect()
}

fn ships_each_line_once_through_an_outage(windows: bool) {
    let cloudwatch = CloudWatch::start();
    let machine = boot(windows, &with_logs(family(windows), ""), &cloudwatch);
    let (file, source) = match windows {
        true => ("ProgramData/Amazon/EC2Launch/log/agent.log", "agent.log"),
        false => ("var/log/cloud-init-output.log", "cloud-init-output"),
    };
    machine
        .append(file, b"a \"q\" \\n\t$(id) `x` 100%s & </b>\r\n+ DB_PASSWORD=hunter2 api_token='a b'\n\xff\x1b\nhalf");
    machine.append(
        "journal/kubelet",
        (0..1100)
            .map(|n| format!("I0101 line {n}\n"))
            .collect::<String>(),
    );
    machine.append("journal/kubelet", "\"".repeat(300_000) + "\n");
    until("the first lines", || {
        shipped(&cloudwatch, "kubelet").len() == 1101
    });

    cloudwatch.service().fail(|_, _| Some("ServiceUnavailable"));
    machine.append("journal/kubelet", format!("{REFUSED}\n"));
    machine.append(file, " a line\n");
    until("a refusal", || cloudwatch.service().faults > 0);
    cloudwatch.service().recover();
    assert!(!machine.has_ended());
    machine.start_agent();
    until("the shipper to make way for the agent", || {
        machine.has_ended()
    });

    let kubelet = shipped(&cloudwatch, "kubelet");
    assert!(
        kubelet.len() == 1102 && kubelet[1101].ends_with(REFUSED) && kubelet[1100].len() == 1500,
        "{:?}",
        kubelet.last()
    );
    assert!((0..1100).all(|n| kubelet[n].ends_with(&format!("line {n}"))));
    let expected = [
        r#"a "q" \n $(id) `x` 100%s & </b>"#,
        "+ DB_PASSWORD=*** api_token=***",
        "??",
        "half a line",
    ];
    assert_eq!(shipped(&cloudwatch, source), expected);
    assert_eq!(
        (
            &cloudwatch.service().violations.clone(),
            machine.read("shipper.log")
        ),
        (&Vec::new(), String::new())
    );
    assert_eq!(cloudwatch.service().groups[GROUP].retention_days, Some(14));
    assert_signed_and_allowed(&machine);
}

/// Pairs of a line and what is shipped of it.
const MASKED: [(&str, &str); 16] = [
    ("+ DOOR=hunter2", "+ DOOR=***"),
    (r"+ DOOR='it'\''s hunter2' run", "+ DOOR=*** run"),
    ("+ export 'DOOR=a hunter2'", "+ export 'DOOR=***"),
    ("$env:DOOR = 'a hunter2'", "$env:DOOR = ***"),
    (
        r#"{"apiKey": "a \" hunter2", "a": 1}"#,
        r#"{"apiKey": ***, "a": 1}"#,
    ),
    ("password: [first, hunter2]", "password: ***"),
    ("join --token hunter2 --v 2", "join --token *** --v 2"),
    ("curl -H 'X-Door: hunter2' x", "curl -H 'X-Door:***"),
    ("curl -u me:hunter2 x", "curl -u me:*** x"),
    (
        "proxy http://me:hunter2@proxy:3128",
        "proxy http://***@proxy:3128",
    ),
    (
        "docker login -u me -p hunter2 x",
        "docker login -u me -p *** x",
    ),
    ("Server=db;Pwd=hunter2;", "Server=db;Pwd=***"),
    ("got k8s-aws-v1.hunter2hunter2", "got ***"),
    (
        "aHVudGVyMmh1bnRlcjJodW50ZXIyaHVudGVyMmh1bnRlcjJodW50ZXIyaHVudGVy",
        "***",
    ),
    (
        "failed to verify token: received 403",
        "failed to verify token: received 403",
    ),
    (
        r#"Get "/api/token": dial tcp"#,
        r#"Get "/api/token": dial tcp"#,
    ),
];

#[test]
fn both_shippers_mask_the_same_secrets() {
    for (windows, file, source) in [
        (false, "var/log/cloud-init-output.log", "cloud-init-output"),
        (
            true,
            "ProgramData/Amazon/EC2Launch/log/agent.log",
            "agent.log",
        ),
    ] {
        let cloudwatch = CloudWatch::start();
        let machine = boot(windows, &with_logs(family(windows), ""), &cloudwatch);
        machine.append(file, MASKED.map(|(line, _)| format!("{line}\n")).concat());
        until("the lines", || {
            shipped(&cloudwatch, source).len() == MASKED.len()
        });
        machine.start_agent();
        until("the shipper to end", || machine.has_ended());
        assert_eq!(shipped(&cloudwatch, source), MASKED.map(|(_, left)| left));
    }
}

fn assert_signed_and_allowed(machine: &BootingInstance) {
    for agent_service_account in [None, Some("agent".to_owned())] {
        let site = ClusterLocation::new("demo.example.com", "us-east-1", "123456789012").unwrap();
        let resources = describe(
            site,
            Options {
                agent_service_account,
                ..Options::default()
            },
        )
        .unwrap()
        .resources;
        let roles = resources.iter().filter_map(|it| {
            if let InfraResource::Role(role) = it {
                Some(role)
            } else {
                None
            }
        });
        let of_nodes: Vec<_> = roles
            .filter(|role| role.trust.to_string().contains("ec2.amazonaws.com"))
            .collect();
        assert_eq!(of_nodes.len(), 2);
        for call in machine.calls() {
            let [group, stream] = ["logGroupName", "logStreamName"]
                .map(|key| call.body[key].as_str().unwrap_or_default());
            let access = Access {
                action: format!("logs:{}", call.action),
                resource: format!(
                    "arn:aws:logs:us-east-1:123456789012:log-group:{group}:log-stream:{stream}"
                ),
                ..Access::default()
            };
            let is_allowed = of_nodes
                .iter()
                .all(|role| role.inline_policies.values().any(|it| allows(it, &access)));
            assert!(call.signed && is_allowed, "{access:?}");
        }
    }
}

fn falls_back_on_the_console_and_ends_in_time(windows: bool) {
    let cloudwatch = CloudWatch::start();
    cloudwatch.service().fail(|_, _| Some("AccessDenied"));
    let data = user_data(
        family(windows),
        "",
        &[("boot-logs", "true"), ("boot-logs-for", "10s")],
    );
    let machine = boot(windows, &data, &cloudwatch);
    machine.append(
        "journal/kubelet",
        format!("I0101 all is well\n {REFUSED} token=abc\n"),
    );
    until("the time to be up", || machine.has_ended());
    let console = machine.read("dev/console");
    assert!(
        console.starts_with("joiner: cannot send boot logs: ")
            && console.contains("AccessDeniedException"),
        "{console}"
    );
    assert_eq!(
        (
            console.matches(&format!("{REFUSED} token=***")).count(),
            console.contains("all is well")
        ),
        (1, false)
    );
    assert!(
        cloudwatch.service().groups.is_empty() && machine.calls().iter().all(|call| call.signed)
    );
}

#[test]
fn bash_ships_each_line_once_through_an_outage() {
    ships_each_line_once_through_an_outage(false);
}

#[test]
fn powershell_ships_each_line_once_through_an_outage() {
    ships_each_line_once_through_an_outage(true);
}

#[test]
fn bash_falls_back_on_the_console_when_every_call_is_refused() {
    falls_back_on_the_console_and_ends_in_time(false);
}

#[test]
fn powershell_falls_back_on_the_console_when_every_call_is_refused() {
    falls_back_on_the_console_and_ends_in_time(true);
}

#[test]
fn a_shipper_that_cannot_start_leaves_the_boot_alone() {
    let logs = BootLogs::new("demo", SignedDuration::from_secs(10)).unwrap();
    for (windows, script) in [
        (false, format!("set -e\n{}", logs.for_linux())),
        (true, logs.for_windows()),
    ] {
        let machine = BootingInstance::new(windows, INSTANCE, "");
        // The shipper finds files at the paths where it needs folders.
        ["run/joiner-boot-logs", "Windows"]
            .iter()
            .for_each(|path| machine.append(path, ""));
        let output = machine.run(&format!("{script}\necho on"));
        assert_eq!(
            (output.status.code(), &output.stdout[..], &output.stderr[..]),
            (Some(0), &b"on\n"[..], &b""[..])
        );
    }
}

/// Windows PowerShell 5.1 does not run on Linux, so the parser of a newer release searches the
/// script for features that 5.1 lacks.
#[test]
fn the_windows_shipper_has_no_newer_syntax_or_commands() {
    let check = r#"
        $tokens = $errors = $null
        $tree = [Management.Automation.Language.Parser]::ParseFile("$env:JOINER_ROOT/ship.ps1", [ref]$tokens, [ref]$errors)
        $errors
        $tokens | Where-Object { "$($_.Kind)" -match '^(Question|AndAnd|OrOr|Ampersand|Clean)' -or $_.Text -match '`[eu]' }
        $own = $tree.FindAll({ $args[0] -is [Management.Automation.Language.FunctionDefinitionAst] }, $true).Name
        $used = $tokens | Where-Object { $_.TokenFlags -match 'CommandName' -or $_.Kind -eq 'Parameter' }
        [string[]]$names = $used.Text | Where-Object { $_ -notin $own } | Select-Object -Unique
        [Array]::Sort($names, [StringComparer]::Ordinal)
        "$names""#;
    let machine = BootingInstance::new(true, INSTANCE, "");
    machine.append("ship.ps1", include_str!("../../src/boot_logs/windows.ps1"));
    let of_5_1 = "-Compress -Depth -ErrorAction -FilterXPath -Headers -Last -LogName -MaxEvents \
                  -Method -Oldest -TimeoutSec ConvertTo-Json ForEach-Object Get-Item Get-Process \
                  Get-WinEvent Invoke-RestMethod New-Object Select-Object Start-Sleep\n";
    assert_eq!(String::from_utf8_lossy(&machine.run(check).stdout), of_5_1);
}

#[test]
fn it_is_small_and_gives_way_to_the_users_own_data() {
    for family in FAMILIES {
        let without = user_data(family, "", &[]);
        let with = with_logs(family, "");
        assert!(!has_boot_logs(&without) && with != without && with.is_ascii());
        assert_eq!(has_boot_logs(&with), family != ImageFamily::Bottlerocket);
        assert!(
            with.len() - without.len() < if family.is_windows() { 6600 } else { 4100 },
            "{family}: {}",
            with.len()
        );

        let long = format!("#{}", "x".repeat(MAX_BYTES - without.len() - 100));
        assert!(!has_boot_logs(&with_logs(family, &long)), "{family}");
    }
    assert_eq!(with_logs(ImageFamily::Custom, "mine"), "mine");
    assert!(
        with_logs(ImageFamily::Windows2019, "using namespace X")
            .starts_with("<powershell>\nusing namespace X\n")
    );
    assert!(BootLogs::new("a; reboot", SignedDuration::ZERO).is_err());
}

#[test]
fn bottlerocket_gets_the_containers_that_read_its_journal_unless_they_are_turned_off() {
    let enabled = |text: String| {
        let document: toml_edit::DocumentMut = text.parse().unwrap();
        ["control", "admin"]
            .map(|name| document["settings"].get("host-containers")?[name]["enabled"].as_bool())
    };
    assert_eq!(
        enabled(user_data(ImageFamily::Bottlerocket, "", &[])),
        [None, None]
    );
    assert_eq!(
        enabled(with_logs(ImageFamily::Bottlerocket, "")),
        [Some(true), Some(true)]
    );
    let own = "settings.host-containers.admin.enabled = false";
    assert_eq!(
        enabled(with_logs(ImageFamily::Bottlerocket, own)),
        [Some(true), Some(false)]
    );
}
