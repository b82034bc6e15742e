//! The annotations by which a pod tells Fluent Bit to leave out or to parse its logs.
//!
//! They are read exactly as Fluent Bit reads them, so that a move changes nothing for any pod.

use joiner_agent_base::pod::LocalPod;

use crate::record::Stream;

/// Says whether the pod has opted out for this container and stream.
pub fn excludes(pod: &LocalPod, container: &str, stream: Stream) -> bool {
    let values = values(pod, "fluentbit.io/exclude", container, stream);
    values.first().is_some_and(|value| {
        ["true", "on", "yes"]
            .iter()
            .any(|word| value.eq_ignore_ascii_case(word))
    })
}

/// Lists the parsers that the pod names for this container and stream, the one that counts first.
pub fn parser_names(pod: &LocalPod, container: &str, stream: Stream) -> Vec<String> {
    let values = values(pod, "fluentbit.io/parser", container, stream);
    values.into_iter().map(String::from).collect()
}

/// Lists the values of `NAME[_STREAM][-CONTAINER]` that apply, in order of precedence. Of those for
/// a container, whose name need only begin so, the last in the alphabet wins, and of the others the
/// first.
fn values<'a>(pod: &'a LocalPod, name: &str, container: &str, stream: Stream) -> Vec<&'a str> {
    let suffix = format!("_{}", stream.name());
    let mut annotations: Vec<_> = pod.annotations.iter().collect();
    annotations.sort();
    let mut values = Vec::new();
    for (key, value) in annotations {
        let Some(rest) = key.strip_prefix(name) else {
            continue;
        };
        let rest = rest.strip_prefix(&suffix).unwrap_or(rest);
        match rest.strip_prefix('-') {
            None if rest.is_empty() => values.push(&**value),
            Some(start) if !start.is_empty() && container.starts_with(start) => {
                values.insert(0, &**value);
            }
            _ => {}
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_annotation_for_a_container_wins_over_that_for_the_pod() {
        for (annotations, wanted) in [
            (vec![("", "On")], [true, true]),
            (vec![("", "1")], [false, false]),
            (vec![("_stderr", "true")], [false, true]),
            (vec![("", "true"), ("-web", "false")], [false, false]),
            (vec![("", "true"), ("_stdout-web", "no")], [false, true]),
            (vec![("", "true"), ("_stdout", "false")], [true, true]),
            (vec![("-we", "true")], [true, true]),
            (vec![("-web2", "true"), ("-", "true")], [false, false]),
            (vec![("d", "true"), ("_stdin", "true")], [false, false]),
        ] {
            let annotation = |(end, value): &(&str, &str)| {
                (format!("fluentbit.io/exclude{end}").into(), (*value).into())
            };
            let pod = LocalPod {
                annotations: annotations.iter().map(annotation).collect(),
                ..Default::default()
            };
            let found = Stream::BOTH.map(|stream| excludes(&pod, "web", stream));
            assert_eq!(found, wanted, "{annotations:?}");
        }
    }
}
