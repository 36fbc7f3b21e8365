//! Keeps a file's structure, names and short plain literals. Every line keeps its number.

use std::ops::Range;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use tree_sitter::Node;

use super::words::{has_only_plain_words, is_plain_name, names_a_secret, pattern};
use crate::syntax::{parse_tree, source_lines};

/// The one comment that is kept. It accepts a `latent-divergence` note on its line.
pub const ACCEPT_COMMENT: &str = "# tracediff: ignore";
const LONGEST_NUMBER: usize = 12;
/// A longer run of literals is data.
const MOST_LISTED_NUMBERS: usize = 8;

/// What surrounds a literal.
#[derive(Clone, Copy, Default)]
struct Around {
    /// It is given to, or compared with, something that is named like a secret.
    is_secret: bool,
    /// It is the wording of an exception.
    is_message: bool,
    is_data: bool,
}

/// The text with no comment, and with `…` for each string that may be a secret or data.
pub fn redact_source(source: &str) -> String {
    let text = source_lines(source).collect::<Vec<_>>().join("\n");
    let Some(tree) = parse_tree(&text) else {
        return String::new();
    };
    let (mut kept, mut end) = (String::new(), 0);
    let mut pending = vec![(tree.root_node(), Around::default())];
    while let Some((node, around)) = pending.pop() {
        if let Some((range, replacement)) = replacement(node, around, &text) {
            kept.push_str(&text[end..range.start.max(end)]);
            kept.push_str(&replacement);
            end = range.end;
        } else {
            let (around, first) = (within(node, around, &text), pending.len());
            pending.extend(node.children(&mut node.walk()).map(|part| (part, around)));
            pending[first..].reverse();
        }
    }
    kept + &text[end..]
}

fn within(node: Node, around: Around, text: &str) -> Around {
    let field = |name| node.child_by_field_name(name);
    let is_named_secret =
        |part: Node| names_a_secret(text[part.byte_range()].trim_end_matches(['"', '\'', ']']));
    let parts = || node.named_children(&mut node.walk()).collect::<Vec<_>>();
    let is_secret = match node.kind() {
        "assignment" | "augmented_assignment" => field("left").is_some_and(is_named_secret),
        "keyword_argument"
        | "default_parameter"
        | "typed_default_parameter"
        | "named_expression" => field("name").is_some_and(is_named_secret),
        "pair" => field("key").is_some_and(is_named_secret),
        "call" => field("function").is_some_and(is_named_secret),
        "comparison_operator" | "argument_list" | "tuple" | "list" | "pattern_list" => {
            parts().into_iter().any(is_named_secret)
        }
        _ => false,
    };
    let is_message = match node.kind() {
        "raise_statement" | "assert_statement" => true,
        "assignment" => {
            field("left").is_some_and(|left| ["msg", "message"].contains(&&text[left.byte_range()]))
        }
        _ => false,
    };
    let numbers = || {
        parts()
            .into_iter()
            .filter(|part| matches!(part.kind(), "integer" | "float"))
    };
    Around {
        is_secret: around.is_secret || is_secret,
        is_message: around.is_message || is_message,
        is_data: matches!(node.kind(), "list" | "tuple") && numbers().count() > MOST_LISTED_NUMBERS,
    }
}

fn replacement(node: Node, around: Around, text: &str) -> Option<(Range<usize>, String)> {
    let (range, own) = (node.byte_range(), &text[node.byte_range()]);
    let line_ends = |each: &str| each.repeat(own.matches('\n').count());
    let new = match node.kind() {
        "comment" if own.contains(&ACCEPT_COMMENT[2..]) => ACCEPT_COMMENT.into(),
        "comment" => {
            let start = text[..range.start].trim_end_matches([' ', '\t']).len();
            return Some((start..range.end, String::new()));
        }
        // Where parsing failed, a string's contents may look like code.
        "ERROR" => line_ends("\n"),
        "string_content" if is_kept(own, around) => return None,
        "string_content" if around.is_message && !around.is_secret => plain_words(own),
        "string_content" => format!("…{}", line_ends("\\\n")),
        "integer" if around.is_secret && own.len() > 3 => "0".into(),
        "integer" | "float" if around.is_data => "0".into(),
        "integer" if own.len() > LONGEST_NUMBER => "0".into(),
        _ => return None,
    };
    Some((range, new))
}

/// Beside a secret's name, only such a name itself is kept, as in `os.environ["HF_TOKEN"]`.
fn is_kept(content: &str, around: Around) -> bool {
    let is_variable = || {
        names_a_secret(content)
            && !content.contains(char::is_lowercase)
            && !content.contains(char::is_numeric)
    };
    is_plain_name(content) && (!around.is_secret || is_variable())
}

fn plain_words(sentence: &str) -> String {
    static CHUNK: LazyLock<Regex> = LazyLock::new(|| pattern(r"[^\s\\]+"));
    let chunk = |found: &Captures| {
        let is_plain = has_only_plain_words(&found[0]) && !found[0].contains("://");
        if is_plain {
            found[0].to_owned()
        } else {
            "…".into()
        }
    };
    CHUNK.replace_all(sentence, chunk).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn structure_names_and_plain_literals_stay() {
        let source = "if mode == \"train\" and batch[\"pixels\"] > 0.5:\n    raise ValueError(f\"no rows in {name}\")\n";
        assert_eq!(redact_source(source), source);
    }

    #[test]
    fn comments_prose_and_secrets_go_and_lines_stay() {
        let source = [
            "\"\"\"About",
            "the patient.\"\"\"",
            "password = 'hunter'  # private",
            "connect(url, api_key=\"plain\", pin=918273)",
            "os.environ.get('HF_TOKEN', 'fallback')",
            "texts = ['a whole sentence', f'sk-9fA3kQ{x}']",
            "if loss < best:  # tracediff: ignore, said the owner",
            "    pass",
        ];
        let expected = [
            "\"\"\"…\\",
            "\"\"\"",
            "password = '…'",
            "connect(url, api_key=\"…\", pin=0)",
            "os.environ.get('HF_TOKEN', '…')",
            "texts = ['…', f'…{x}']",
            "if loss < best:  # tracediff: ignore",
            "    pass",
        ];
        assert_eq!(redact_source(&source.join("\n")), expected.join("\n"));
    }
}
