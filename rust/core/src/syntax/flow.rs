//! Says what an expression's value, and what its length, are computed from.

use tree_sitter::Node;

use super::Path;
use super::expressions::{Expressions, children};

const MOST_DEPTH: usize = 32;
const MOST_PARTS: usize = 32;
/// These look at how large a thing is, and not at what it holds.
const SIZES: [&str; 5] = ["len", "numel", "shape", "size", "nelement"];
/// These look at neither.
const KINDS: [&str; 14] = [
    "device",
    "dim",
    "dtype",
    "empty_like",
    "hasattr",
    "is_cuda",
    "is_tensor",
    "isinstance",
    "ndim",
    "ones_like",
    "requires_grad",
    "training",
    "type",
    "zeros_like",
];
/// The length of their result follows from the values of their arguments.
const COUNTED: [&str; 6] = [
    "arange",
    "chunk",
    "islice",
    "range",
    "tensor_split",
    "trange",
];
/// That of theirs follows from the values that they are called on.
const SELECTING: [&str; 6] = [
    "Counter",
    "argwhere",
    "masked_select",
    "nonzero",
    "set",
    "unique",
];
/// The first thing that they are given is the length of their result.
const FACTORIES: [&str; 5] = ["empty", "ones", "rand", "randn", "zeros"];
/// Their result is as long as what they are given.
const SAME_LENGTH: &str = "DataLoader Subset TensorDataset as_tensor cat clone contiguous cpu cuda detach enumerate flatten float \
    from_numpy items iter keys list long reshape reversed sorted split stack tensor to tolist tqdm tuple values view zip";

#[derive(Clone, Debug, Default)]
#[expect(
    clippy::struct_excessive_bools,
    reason = "any of them can hold with any other"
)]
pub(crate) struct Flow {
    /// Its value depends on their values.
    pub values: Vec<Path>,
    /// Its value depends on their lengths.
    pub measured: Vec<Path>,
    /// Its length depends on their values.
    pub counts: Vec<Path>,
    /// Its length depends on their lengths.
    pub lengths: Vec<Path>,
    /// Its length is that of what these functions return.
    pub makers: Vec<String>,
    /// They index it, so its length depends on their values if they are masks.
    pub indices: Vec<Path>,
    /// Each variable that it indexes, with a variable that is one of the indices.
    pub lookups: Vec<(Path, Path)>,
    /// It tests whether they are `None`.
    pub optional: Vec<Path>,
    pub strided: Option<Box<Strided>>,
    /// What it calls, with any module or object before the name.
    pub callees: Vec<String>,
    /// Its outermost operation is a comparison.
    pub is_mask: bool,
    /// Its outermost operation is a call.
    pub is_call: bool,
    pub has_and: bool,
    pub reads_gradient: bool,
    /// It has `%` or `//`.
    pub divides: bool,
    /// Of each element, if it is a tuple.
    pub parts: Vec<Flow>,
    /// It makes a dictionary with nothing in it.
    pub is_empty_mapping: bool,
    /// Of each value with a string for its key, if it is a dictionary.
    pub entries: Vec<(String, Flow)>,
}

/// `data[start::stride]`, or `range(start, len(data), stride)`.
#[derive(Clone, Debug)]
pub(crate) struct Strided {
    pub data: Vec<Path>,
    pub start: Flow,
    pub stride: Flow,
}

fn field<'t>(node: Node<'t>, name: &str) -> Option<Node<'t>> {
    node.child_by_field_name(name)
}

fn is_mask(node: Node) -> bool {
    let mut pending = vec![node];
    while let Some(node) = pending.pop() {
        let is_logic = ["parenthesized_expression", "unary_operator"].contains(&node.kind())
            || field(node, "operator")
                .is_some_and(|operator| ["&", "|"].contains(&operator.kind()));
        if node.kind() == "comparison_operator" {
            return true;
        } else if is_logic {
            pending.extend(children(node));
        }
    }
    false
}

impl Expressions<'_> {
    pub(super) fn flow(&self, node: Node) -> Flow {
        let mut flow = self.flow_of_part(node);
        if ["expression_list", "tuple"].contains(&node.kind()) {
            flow.parts = children(node)
                .into_iter()
                .take(MOST_PARTS)
                .map(|part| self.flow_of_part(part))
                .collect();
        }
        let maker = field(node, "function").map(|function| self.split(function).0);
        let pairs = match maker.as_deref() {
            Some("Counter" | "OrderedDict" | "defaultdict" | "dict") => field(node, "arguments"),
            _ => Some(node).filter(|own| own.kind() == "dictionary"),
        };
        if let Some(pairs) = pairs.map(children) {
            flow.is_empty_mapping =
                pairs.len() <= usize::from(maker.as_deref() == Some("defaultdict"));
            let entry = |pair: Node| {
                if let Some(name) =
                    field(pair, "name").filter(|_| pair.kind() == "keyword_argument")
                {
                    return Some((self.text(name), self.flow_of_part(field(pair, "value")?)));
                }
                let key = field(pair, "key").filter(|key| key.kind() == "string")?;
                Some((
                    self.text(key.named_child(1)?),
                    self.flow_of_part(field(pair, "value")?),
                ))
            };
            flow.entries = pairs
                .into_iter()
                .take(MOST_PARTS)
                .filter_map(entry)
                .collect();
        }
        flow
    }

    pub(super) fn flow_of_part(&self, node: Node) -> Flow {
        let mut flow = Flow {
            is_mask: is_mask(node),
            is_call: node.kind() == "call",
            ..Flow::default()
        };
        self.add_value(node, &mut flow, 0);
        self.add_length(node, &mut flow, 0);
        flow
    }

    fn value_of(&self, node: Node, depth: usize) -> Flow {
        let mut flow = Flow::default();
        self.add_value(node, &mut flow, depth + 1);
        flow
    }

    fn values_of(&self, node: Node, depth: usize) -> Vec<Path> {
        self.value_of(node, depth).values
    }

    /// `None` if the data is cut to fit on the spot.
    fn strided(&self, [start, data, stride]: [Node; 3], depth: usize) -> Option<Box<Strided>> {
        let whole = self.value_of(data, depth);
        (!whole.divides).then(|| {
            Box::new(Strided {
                data: [whole.values, whole.measured].concat(),
                start: self.value_of(start, depth),
                stride: self.value_of(stride, depth),
            })
        })
    }

    /// The last name of what is called or looked up, and the object before that.
    fn split<'t>(&self, node: Node<'t>) -> (String, Option<Node<'t>>) {
        let name =
            field(node, "attribute").or(Some(node).filter(|node| node.kind() == "identifier"));
        (
            name.map(|name| self.text(name)).unwrap_or_default(),
            field(node, "object"),
        )
    }

    fn add_value(&self, node: Node, flow: &mut Flow, depth: usize) {
        if depth > MOST_DEPTH || flow.values.len() + flow.callees.len() > MOST_PARTS {
            return;
        }
        let operators = || {
            node.children(&mut node.walk())
                .map(|child| child.kind())
                .collect::<Vec<_>>()
        };
        let target = field(node, "function").unwrap_or(node);
        let (name, object) = if matches!(node.kind(), "call" | "attribute") {
            self.split(target)
        } else {
            (String::new(), None)
        };
        let parts = match node.kind() {
            "lambda" => return,
            _ if ["grad", "clip_grad_norm_"].contains(&&*name) => {
                return flow.reads_gradient = true;
            }
            _ if KINDS.contains(&&*name) => return,
            _ if SIZES.contains(&&*name) => {
                let measured = object.or_else(|| field(node, "arguments")?.named_child(0));
                let mut inner = Flow::default();
                measured.inspect(|&measured| self.add_length(measured, &mut inner, depth + 1));
                flow.measured.extend(inner.lengths);
                return flow.values.extend(inner.counts);
            }
            "comparison_operator"
                if operators().iter().any(|own| ["is", "is not"].contains(own)) =>
            {
                let is_none = node.named_child(1).is_some_and(|own| own.kind() == "none");
                let tested = node.named_child(0).and_then(|own| self.path(own));
                return flow.optional.extend(tested.filter(|_| is_none));
            }
            "comparison_operator"
                if operators().iter().any(|own| ["in", "not in"].contains(own))
                    && node
                        .named_child(0)
                        .is_some_and(|key| key.kind() == "string") =>
            {
                return flow.measured.extend(
                    node.named_child(1)
                        .and_then(|container| self.path(container)),
                );
            }
            "call" => {
                flow.callees
                    .push(self.path(target).map_or(name, |path| path.to_string()));
                [object.or(Some(target)), field(node, "arguments")]
                    .into_iter()
                    .flatten()
                    .collect()
            }
            "keyword_argument" => Vec::from_iter(field(node, "value")),
            "for_in_clause" => Vec::from_iter(field(node, "right")),
            "attribute" if self.path(node).is_none() => Vec::from_iter(object),
            _ => {
                if let Some(path) = self.path(node) {
                    return flow.values.push(path);
                }
                if let (Some(table), "subscript") = (
                    field(node, "value").and_then(|own| self.path(own)),
                    node.kind(),
                ) {
                    let indices = children(node)
                        .into_iter()
                        .skip(1)
                        .filter_map(|own| self.path(own));
                    flow.lookups
                        .extend(indices.map(|index| (table.clone(), index)));
                }
                flow.has_and |= operators().contains(&"and");
                flow.divides |= operators().iter().any(|own| ["%", "//"].contains(own));
                children(node)
            }
        };
        for part in parts {
            self.add_value(part, flow, depth + 1);
        }
    }

    fn add_length(&self, node: Node, flow: &mut Flow, depth: usize) {
        if let Some(path) = self.path(node) {
            return flow.lengths.push(path);
        }
        let parts = match node.kind() {
            _ if depth > MOST_DEPTH || flow.lengths.len() + flow.counts.len() > MOST_PARTS => {
                return;
            }
            "parenthesized_expression" => children(node),
            // Lists are joined, and tensors keep their size.
            "binary_operator" if field(node, "operator").is_some_and(|own| own.kind() == "+") => {
                children(node)
            }
            "subscript" => self.add_selection(node, flow, depth),
            "list_comprehension"
            | "set_comprehension"
            | "dictionary_comprehension"
            | "generator_expression" => {
                let clauses = children(node);
                let sources: Vec<Node> = clauses
                    .iter()
                    .filter(|own| own.kind() == "for_in_clause")
                    .filter_map(|own| field(*own, "right"))
                    .collect();
                for filter in clauses.iter().filter(|own| own.kind() == "if_clause") {
                    let read = self.values_of(*filter, depth);
                    flow.counts.extend(
                        sources
                            .iter()
                            .filter(|_| !read.is_empty())
                            .flat_map(|source| self.values_of(*source, depth)),
                    );
                    flow.counts.extend(read);
                }
                sources
            }
            "call" => {
                let (Some(function), Some(arguments)) =
                    (field(node, "function"), field(node, "arguments"))
                else {
                    return;
                };
                let (name, object) = self.split(function);
                if let Ok(parts) = children(arguments).try_into()
                    && name.ends_with("range")
                {
                    flow.strided = self.strided(parts, depth);
                }
                if COUNTED.contains(&&*name) {
                    let last = children(arguments)
                        .into_iter()
                        .rfind(|own| own.kind() != "keyword_argument");
                    let counting = if name.ends_with("range") {
                        Some(arguments)
                    } else {
                        last
                    };
                    let mut inner = Flow::default();
                    counting.inspect(|&counting| self.add_value(counting, &mut inner, depth + 1));
                    flow.lengths.extend(inner.measured);
                    return flow.counts.extend(inner.values);
                } else if FACTORIES.contains(&&*name) {
                    let first = arguments
                        .named_child(0)
                        .map(|size| self.value_of(size, depth))
                        .unwrap_or_default();
                    flow.lengths.extend(first.measured);
                    return flow.counts.extend(first.values);
                } else if name == "bincount" {
                    let is_least = |own: &Node| {
                        field(*own, "name").is_some_and(|name| self.text(name) == "minlength")
                    };
                    let least = children(arguments).into_iter().find(is_least);
                    return flow
                        .counts
                        .extend(self.values_of(least.unwrap_or(node), depth));
                } else if SELECTING.contains(&&*name) {
                    return flow.counts.extend(self.values_of(node, depth));
                } else if !SAME_LENGTH.split_whitespace().any(|known| known == name) {
                    return flow.makers.push(name);
                }
                self.as_long_as(&name, object, arguments)
            }
            _ => return,
        };
        for part in parts {
            self.add_length(part, flow, depth + 1);
        }
    }

    /// What decides the length of the result of a call that keeps a length.
    fn as_long_as<'t>(
        &self,
        name: &str,
        object: Option<Node<'t>>,
        arguments: Node<'t>,
    ) -> Vec<Node<'t>> {
        let is_sampler = |own: &Node| {
            field(*own, "name").is_some_and(|name| self.text(name).ends_with("sampler"))
        };
        let given = children(arguments);
        match given.iter().copied().find(is_sampler) {
            Some(sampler) => Vec::from_iter(field(sampler, "value")),
            None if arguments.kind() != "argument_list" => vec![arguments],
            None if name == "Subset" => Vec::from_iter(given.last().copied()),
            // It ends with the shortest.
            None if name == "zip" && given.len() > 1 => Vec::new(),
            None => object.into_iter().chain(given.first().copied()).collect(),
        }
    }

    /// Returns what is selected from, if its length carries over.
    fn add_selection<'t>(&self, node: Node<'t>, flow: &mut Flow, depth: usize) -> Vec<Node<'t>> {
        let (Some(data), Some(index)) = (field(node, "value"), field(node, "subscript")) else {
            return Vec::new();
        };
        if is_mask(index) {
            flow.counts.extend(self.values_of(index, depth));
        } else if index.kind() != "slice" {
            flow.indices.extend(self.path(index));
        } else if let [start, stride] = children(index)[..]
            && self.text(index).contains("::")
        {
            flow.strided = self.strided([start, data, stride], depth);
        } else if let [only] = children(index)[..] {
            // With both ends, it is mostly a window of one length.
            flow.counts.extend(self.values_of(only, depth));
        }
        Vec::new()
    }
}
