//! Formats a diff as text, or as Markdown for a pull request.

use joiner_model::SignedDuration;
use joiner_preview::diff::{
    DaemonSetCost, DiffEffect, FieldChange, NodeEffect, ObjectAction, ObjectChange, Rollout,
    UnschedulablePods,
};
use serde_json::Value;

use super::DiffDocument;
use crate::output;
use crate::units::{HOURS_A_MONTH, count_with_noun};

/// In Markdown, a table or diff with at least this many lines is collapsed.
const FOLDED_FROM: usize = 25;
const PODS_NAMED: usize = 3;

/// A part of the output, before it is formatted as text or as Markdown.
enum Block {
    Heading(&'static str),
    Sentences(Vec<String>),
    /// Lines that start with `+`, `-`, `~` or a space.
    Diff(Vec<String>),
    Table(&'static [&'static str], Vec<Vec<String>>),
}

pub fn text(document: &DiffDocument) -> String {
    let render = |block| match block {
        Block::Heading(_) => None,
        Block::Sentences(lines) | Block::Diff(lines) => Some(output::lines(lines)),
        Block::Table(header, rows) => Some(output::table(header, rows)),
    };
    blocks(document)
        .into_iter()
        .filter_map(render)
        .collect::<Vec<_>>()
        .join("\n\n")
}

pub fn markdown(document: &DiffDocument) -> String {
    let row = |cells: &[String]| {
        format!(
            "| {} |",
            cells
                .iter()
                .map(|it| escaped(it))
                .collect::<Vec<_>>()
                .join(" | ")
        )
    };
    let render = |block| match block {
        Block::Heading(title) => format!("### {title}"),
        Block::Sentences(lines) => lines
            .iter()
            .map(|it| format!("- {}", escaped(it)))
            .collect::<Vec<_>>()
            .join("\n"),
        Block::Diff(lines) => {
            let body = output::lines(&lines);
            let fence = "`".repeat(
                body.split(|c| c != '`')
                    .map(str::len)
                    .max()
                    .unwrap_or(0)
                    .max(2)
                    + 1,
            );
            folded(
                lines.len(),
                "lines",
                format!("{fence}diff\n{body}\n{fence}"),
            )
        }
        Block::Table(header, rows) => {
            let titles: Vec<_> = header
                .iter()
                .map(|it| format!("{}{}", &it[..1], it[1..].to_lowercase()))
                .collect();
            let top = [row(&titles), format!("|{}", "---|".repeat(header.len()))];
            let lines: Vec<_> = top
                .into_iter()
                .chain(rows.iter().map(|cells| row(cells)))
                .collect();
            folded(rows.len(), "nodes", lines.join("\n"))
        }
    };
    blocks(document)
        .into_iter()
        .map(render)
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn folded(count: usize, what: &str, body: String) -> String {
    match count {
        ..FOLDED_FROM => body,
        _ => format!("<details><summary>{count} {what}</summary>\n\n{body}\n\n</details>"),
    }
}

/// Escapes text from users' objects, so that it cannot become markup, a mention or a formula.
fn escaped(text: &str) -> String {
    let escape = |c: char| match c {
        '\\' | '`' | '*' | '_' | '[' | ']' | '<' | '>' | '|' | '&' | '~' | '$' => format!("\\{c}"),
        '@' => "@\u{200b}".to_owned(),
        _ => c.to_string(),
    };
    output::one_line(text).chars().map(escape).collect()
}

fn blocks(
    DiffDocument {
        changes,
        not_compared,
        effect,
    }: &DiffDocument,
) -> Vec<Block> {
    let count = |action| {
        changes
            .iter()
            .filter(|change| change.action == action)
            .count()
    };
    let [added, changed, removed] = [
        ObjectAction::Add,
        ObjectAction::Change,
        ObjectAction::Remove,
    ]
    .map(count);
    let mut summary = vec![match changes.len() {
        0 => "No differences.".to_owned(),
        _ => format!("Objects: {added} added, {changed} changed, {removed} removed."),
    }];
    summary.extend(
        not_compared
            .iter()
            .map(|id| format!("{id} is not compared.")),
    );
    if (changes.iter().flat_map(|it| &it.fields)).any(|field| field.masked) {
        summary.push(
            "What may be secret is masked. --show-values shows all but a Secret's.".to_owned(),
        );
    }
    if changes.is_empty() {
        return vec![Block::Sentences(summary)];
    }
    let lines = changes.iter().flat_map(object_lines).collect();
    let mut blocks = vec![
        Block::Heading("Changes"),
        Block::Diff(lines),
        Block::Sentences(summary),
        Block::Heading("Effect"),
    ];
    match effect {
        Some(effect) => blocks.extend(effect_blocks(effect)),
        None => blocks.push(Block::Sentences(vec![
            "The effect is not known, as the input has errors.".to_owned(),
        ])),
    }
    blocks
}

fn object_lines(change: &ObjectChange) -> Vec<String> {
    let sign = match change.action {
        ObjectAction::Add => '+',
        ObjectAction::Change => '~',
        ObjectAction::Remove => '-',
    };
    let title = format!("{sign} {}", change.id);
    std::iter::once(title)
        .chain(change.fields.iter().flat_map(field_lines))
        .collect()
}

fn field_lines(field: &FieldChange) -> Vec<String> {
    let FieldChange {
        path,
        from,
        to,
        lines,
        ..
    } = field;
    if !lines.is_empty() {
        let lines = lines
            .iter()
            .map(|(sign, line)| format!("{sign}       {}", line.replace('\t', "    ")));
        return std::iter::once(format!("      {path}:"))
            .chain(lines)
            .collect();
    }
    if from == to {
        return vec![format!("~     {path}: a masked value has changed")];
    }
    let line = |(sign, value): (char, &Option<Value>)| {
        Some(format!("{sign}     {path}: {}", value.as_ref()?))
    };
    [('-', from), ('+', to)]
        .into_iter()
        .filter_map(line)
        .collect()
}

fn effect_blocks(effect: &DiffEffect) -> Vec<Block> {
    let noun = if effect.nodes_are_planned {
        "planned node"
    } else {
        "node"
    };
    let mut sentences = vec![match effect.nodes.len() {
        0 if effect.may_drift.is_empty() => format!("No {noun} would be replaced."),
        0 => format!("No {noun} is sure to be replaced."),
        nodes => format!(
            "{} would go, and {} would move.",
            count_with_noun(nodes, noun),
            count_with_noun(effect.pods_moved, "pod")
        ),
    }];
    if !effect.may_drift.is_empty() {
        let nodes = count_with_noun(effect.may_drift.len(), noun);
        sentences.push(format!(
            "{nodes} may drift, if the changed selectors select something else in AWS."
        ));
    }
    sentences.extend(effect.rolls.iter().map(rollout));
    sentences.extend(effect.unschedulable.iter().map(unschedulable));
    let before = effect.hourly_cost_before;
    let after = effect.hourly_cost_after;
    sentences.push(format!(
        "Cost: ${before:.4} an hour before, ${after:.4} after ({}).",
        monthly(after - before)
    ));
    let running = effect.hourly_cost_running;
    sentences.extend(running.map(|cost| {
        format!("Both are of a fresh plan. The nodes that run now cost ${cost:.4} an hour.")
    }));
    sentences.extend(effect.daemon_sets.iter().map(daemon_set));
    let rows: Vec<_> = effect
        .nodes
        .iter()
        .chain(&effect.may_drift)
        .map(node_row)
        .collect();
    let mut blocks = vec![Block::Sentences(sentences)];
    if !rows.is_empty() {
        blocks.push(Block::Table(
            &["NODE", "POOL", "PODS", "REASON", "FIELDS", "NOTE"],
            rows,
        ));
    }
    blocks
}

fn monthly(hourly: f64) -> String {
    format!(
        "{}${:.2} a month",
        if hourly < 0.0 { '-' } else { '+' },
        hourly.abs() * HOURS_A_MONTH
    )
}

fn rollout(
    Rollout {
        node_pool,
        nodes,
        most_at_once,
        wait_seconds,
        seconds,
        stopped_by,
    }: &Rollout,
) -> String {
    let nodes = count_with_noun(*nodes as usize, "node");
    let time = |seconds: i64| format!("{:#}", SignedDuration::from_secs(seconds));
    let Some(seconds) = seconds else {
        return format!(
            "NodePool {node_pool}: {nodes} would wait for ever, as {}.",
            stopped_by.as_deref().unwrap_or_default()
        );
    };
    let wait = if *wait_seconds > 0 {
        format!(
            ", of which {} is the wait for a budget",
            time(*wait_seconds)
        )
    } else {
        String::new()
    };
    format!(
        "NodePool {node_pool}: {nodes}, at most {most_at_once} at once, in about {}{wait}.",
        time(*seconds)
    )
}

fn unschedulable(UnschedulablePods { pods, reason }: &UnschedulablePods) -> String {
    let named = pods[..pods.len().min(PODS_NAMED)].join(", ");
    let rest = if pods.len() > PODS_NAMED {
        format!(" and {} more", pods.len() - PODS_NAMED)
    } else {
        String::new()
    };
    format!(
        "{} would not fit ({named}{rest}): {reason}.",
        count_with_noun(pods.len(), "pod")
    )
}

fn daemon_set(
    DaemonSetCost {
        name,
        nodes,
        hourly_cost,
        hourly_share,
    }: &DaemonSetCost,
) -> String {
    let nodes = count_with_noun(*nodes, "node");
    let per_month = monthly(*hourly_cost);
    format!(
        "DaemonSet {name} adds ${hourly_cost:.4} an hour ({per_month}). Its room on {nodes} is \
         worth ${hourly_share:.4} an hour."
    )
}

fn node_row(node: &NodeEffect) -> Vec<String> {
    let mut notes = Vec::new();
    if let Some(why) = &node.blocked_by {
        notes.push(format!("it stays while {why}"));
    }
    if node.already_drifted {
        notes.push("it has drifted already".to_owned());
    }
    notes.extend(node.message.clone());
    let name = node.name.clone();
    let pool = node.node_pool.clone();
    vec![
        name,
        pool,
        node.pods.to_string(),
        node.reason.to_owned(),
        node.fields.join(", "),
        notes.join("; "),
    ]
}
