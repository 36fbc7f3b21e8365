//! Turns text as it was pasted into the lines that each process printed.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::{Captures, Regex};

use super::fact::{GroupTag, Who};
use super::prefixes::{self, Level, Prefixes};
use crate::model::plausible_rank;

/// The widths at which terminals and mail wrap text.
const WRAPPING_WIDTHS: std::ops::RangeInclusive<usize> = 60..=240;
/// Two lines that share this many bytes begin with the same prefix.
const SAME_START: usize = 6;

macro_rules! pattern {
    ($name:ident, $($text:literal),+) => {
        static $name: LazyLock<Regex> =
            LazyLock::new(|| Regex::new(concat!($($text),+)).expect("the pattern is valid"));
    };
}

pattern!(NOISE, r"(?:\x1b|\^\[|␛)\[[0-9;?]*[A-Za-z]|\x00+");
pattern!(RANK, r"\[rank([0-9]+)\]: ?");
pattern!(
    PREFIX,
    r"^(?:> |[0-9]{4}-[0-9-]{5}T[0-9:.Z+-]+ (?:std(?:out|err) [FP] )?",
    r"|\[pod/(?<pod>[^/\]]+)[^\]]*\] ",
    r"| *(?<task>[0-9]+): ",
    r"|\[[0-9]+,(?<mpi>[0-9]+)\]<std(?:out|err)>: ?",
    r"|\[(?:default|trainer|worker)(?<local>[0-9]+)\]:",
    r"|\((?<actor>[^()]{0,60}?) ?pid=(?<pid>[0-9]+)(?:, ip=(?<ip>[0-9.]+))?\) ",
    r"|(?<host>[a-z0-9.-]*[0-9][a-z0-9.-]*): )"
);
pattern!(
    LINE_START,
    r#"^(?:$|\[[a-z]+[0-9]+\]:|\[(?:[EWI][0-9 ]|20[0-9]{2}-|pod/)|\s\s|\t|={3}|-{3}|[│╭╰]|File ""#,
    r"|Traceback|Thread |Process |[EWI][0-9]{4} |20[0-9]{2}-[0-9]{2}|[0-9]+: |\([^()\s]* ?pid=",
    r"|[[:word:].]+(?:Error|Exception)\b|ERROR:|WARNING:|srun|slurm|terminate |#[0-9]+ \S+ from",
    r"|[[:word:].-]+:[0-9]+:[0-9]+ )"
);
pattern!(
    NCCL_PROCESS,
    r"([[:word:].-]+):([0-9]+):[0-9]+ \[-?[0-9]+\] "
);
pattern!(
    GROUP,
    r"\[(?:PG (?:ID )?(?<id>[0-9]+)(?: PG GUID (?<name>[^\s(]+))? ?(?:\((?<about>[^)]*)\))? )?",
    r"Rank (?<rank>[0-9]+)\] ",
    r"|\[TC\]\[rank=(?<new_rank>[0-9]+)\]\[name=(?<new_name>[^\]]*)\]"
);
pub struct Line<'a> {
    /// Who printed it, by its prefixes.
    pub speaker: Who,
    /// It has the prefix that torch gives the lines of an uncaught exception.
    pub has_rank_prefix: bool,
    /// The rank in torchrun's own prefix, where torch's follows that.
    pub shown_rank: Option<u32>,
    pub level: Level,
    pub text: &'a str,
    whole: &'a str,
}

pub fn without_noise(text: &str) -> String {
    // A log that was copied from a web page has hard spaces.
    NOISE.replace_all(text, "").replace('\u{a0}', " ")
}

/// Splits at any line end, and joins what a terminal wrapped.
pub fn split(text: &str) -> Vec<Cow<'_, str>> {
    let raw = text.lines().flat_map(|line| line.split('\r'));
    let raw: Vec<Cow<str>> = raw.map(out_of_json).collect();
    let width = raw.iter().map(|line| line.chars().count()).max();
    let Some(width) = width.filter(|width| WRAPPING_WIDTHS.contains(width)) else {
        return raw;
    };
    let (mut joined, mut last_length) = (Vec::<Cow<str>>::new(), 0);
    for line in raw {
        let length = line.chars().count();
        let first_word = line.split(' ').next().map_or(0, str::len);
        let was_cut = last_length == width;
        let is_full =
            was_cut || (last_length + 1 + first_word > width && !line.starts_with([' ', '[']));
        // Lines of one kind are often equally long.
        let begins_alike = joined.last().is_some_and(|last| {
            line.get(..SAME_START)
                .is_some_and(|start| last.starts_with(start))
        });
        let goes_on = is_full && !begins_alike && !LINE_START.is_match(&line);
        match joined.last_mut().filter(|_| goes_on) {
            Some(last) if was_cut => last.to_mut().push_str(&line),
            Some(last) => last.to_mut().extend([" ", &line]),
            None => joined.push(line),
        }
        last_length = length;
    }
    joined
}

/// Docker stores each line in a JSON object.
fn out_of_json(line: &str) -> Cow<'_, str> {
    #[derive(serde::Deserialize)]
    struct Entry {
        log: String,
    }
    let entry = Some(line).filter(|line| line.starts_with("{\"log\":"));
    let entry = entry.and_then(|line| serde_json::from_str::<Entry>(line).ok());
    entry.map_or(line.into(), |entry| entry.log.trim_end().to_owned().into())
}

/// Ranks write to one file without a lock, so two of their lines can share one.
pub fn parse(line: &str) -> Vec<Line<'_>> {
    let (speaker, rest) = strip_prefixes(line);
    let prefixes: Vec<Captures> = RANK.captures_iter(rest).collect();
    let start = |index: usize| {
        prefixes
            .get(index)
            .map_or(rest.len(), |found| found.get_match().start())
    };
    let mut lines = Vec::new();
    if start(0) > 0 || prefixes.is_empty() {
        lines.push(Line {
            speaker: speaker.clone(),
            has_rank_prefix: false,
            shown_rank: None,
            level: Level::default(),
            text: &rest[..start(0)],
            whole: &line[..line.len() - rest.len() + start(0)],
        });
    }
    for (index, found) in prefixes.iter().enumerate() {
        let text = &rest[found.get_match().end()..start(index + 1)];
        // A launcher's prefix is that of the process that began the line.
        let launched = if start(index) == 0 {
            speaker.clone()
        } else {
            Who::default()
        };
        lines.push(Line {
            speaker: Who {
                rank: found[1].parse().ok().and_then(plausible_rank),
                ..launched
            },
            has_rank_prefix: found[0].ends_with(' '),
            shown_rank: (index == 1 && start(0) == 0 && prefixes[0].get_match().end() == start(1))
                .then(|| prefixes[0][1].parse().ok())
                .flatten(),
            level: Level::default(),
            text,
            whole: text,
        });
    }
    lines
}

fn number(found: &Captures, name: &str) -> Option<u32> {
    found.name(name)?.as_str().parse().ok()
}

fn rank(found: &Captures, name: &str) -> Option<u32> {
    plausible_rank(number(found, name)?.into())
}

fn strip_prefixes(mut text: &str) -> (Who, &str) {
    const MOST_PREFIXES: usize = 6;
    let mut who = Who::default();
    for _ in 0..MOST_PREFIXES {
        let Some(found) = PREFIX.captures(text) else {
            break;
        };
        who.task = who.task.or(rank(&found, "task"));
        who.rank = who.rank.or(rank(&found, "mpi"));
        who.local_rank = who.local_rank.or(rank(&found, "local"));
        who.pid = who.pid.or(number(&found, "pid"));
        who.rank = who
            .rank
            .or_else(|| prefixes::named_in(found.name("actor")?.as_str()).rank);
        if let Some(host) = ["pod", "ip", "host"]
            .iter()
            .find_map(|name| found.name(name))
        {
            who.host = host.as_str().into();
        }
        text = &text[found.get_match().end()..];
    }
    (who, text)
}

impl Line<'_> {
    pub fn strip(&mut self, learnt: &Prefixes) {
        let (prefix, text) = learnt.split(self.text);
        if !prefix.is_empty() {
            let named = prefixes::named_in(prefix);
            self.speaker.label = prefixes::speaker(prefix);
            self.speaker.rank = self.speaker.rank.or(named.rank);
            self.speaker.local_rank = self.speaker.local_rank.or(named.local_rank);
            (self.text, self.level, self.has_rank_prefix) = (text, prefixes::level(prefix), false);
            let (inner, text) = strip_prefixes(self.text);
            self.text = text;
            self.speaker.task = self.speaker.task.or(inner.task);
            self.speaker.local_rank = self.speaker.local_rank.or(inner.local_rank);
            self.speaker.pid = self.speaker.pid.or(inner.pid);
        }
    }

    /// The speaker, with what the tags within the line add, and the group that they name.
    pub fn tagged(&self) -> (Who, Option<GroupTag>) {
        let mut who = self.speaker.clone();
        if let Some(found) = NCCL_PROCESS.captures(self.text) {
            who = who.on(&found[1]).with_pid(found[2].parse().unwrap_or(0));
        }
        let Some(tag) = GROUP.captures(self.text) else {
            return (who, None);
        };
        who.group_rank = rank(&tag, "rank").or(rank(&tag, "new_rank"));
        let name = ["name", "id", "new_name"]
            .iter()
            .find_map(|name| tag.name(name));
        let group = name.map(|name| GroupTag {
            name: name.as_str().into(),
            description: tag.name("about").map_or("", |about| about.as_str()).into(),
            local_id: number(&tag, "id"),
        });
        if group.as_ref().is_some_and(GroupTag::is_default) {
            who.rank = who.rank.or(who.group_rank);
        }
        (who, group)
    }

    pub fn time(&self) -> Option<i64> {
        super::clock::time_in(self.whole)
    }
}
