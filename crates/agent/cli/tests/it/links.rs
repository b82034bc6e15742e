//! A `file_path` that leads through absolute links, which only the node itself could follow as
//! they are.

use std::fs;
use std::os::unix::fs::symlink;

use serde_json::json;

use crate::node::append;
use crate::running::Site;

#[test]
fn links_to_files_and_folders_are_followed_under_the_host_root() {
    let site = Site::new();
    let node = &site.node;
    append(&node.path("data/pods/web/0.log.20270101-000000"), "older\n");
    append(&node.path("data/pods/web/0.log"), "newer\n");
    append(&node.path("data/releases/7/app.txt"), "released\n");
    for (link, target) in [
        ("var/log/pods", "/data/pods"),
        (
            "var/log/linked/web.log",
            "/var/log/linked/../pods/web/0.log",
        ),
        ("var/log/linked/loop.log", "/var/log/linked/loop.log"),
        ("var/log/linked/away.log", "/unmounted/0.log"),
        ("srv/shop/current", "/data/releases/7"),
    ] {
        fs::create_dir_all(node.path(link).parent().unwrap()).unwrap();
        symlink(target, node.path(link)).unwrap();
    }
    let entry = |path: &str, group: &str, for_each: bool| {
        json!({
            "file_path": path,
            "log_group_name": group,
            "log_stream_name": "s",
            "publish_multi_logs": for_each,
        })
    };
    let list = [
        entry("/var/log/linked/*.log", "all", false),
        entry("/var/log/linked/w*.log", "each", true),
        entry("/srv/*/current/app.txt", "folder", false),
    ];
    let config =
        node.config(&json!({"logs": {"logs_collected": {"files": {"collect_list": list}}}}));
    let log = site.once(&["--config", config.to_str().unwrap()]);

    let service = site.cloudwatch.service();
    let stored = |group: &str| {
        let events = service.groups[group].streams.values().flatten();
        Vec::from_iter(events.map(|event| event.message.clone()))
    };
    assert_eq!(stored("all"), ["older", "newer"]);
    assert_eq!(stored("each"), ["older", "newer"]);
    assert_eq!(stored("folder"), ["released"]);
    let mut streams = service.groups["each"].streams.keys();
    assert!(streams.all(|name| name.ends_with("var_log_linked_web.log")));
    assert!(log.contains("unmounted/0.log, which is not there"), "{log}");
}
