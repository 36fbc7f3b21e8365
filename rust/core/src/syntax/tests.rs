use super::*;

fn only(text: &str) -> Statement {
    Syntax::parse(text).statement(1).unwrap().clone()
}

fn names(paths: &[Path]) -> String {
    let names: Vec<String> = paths.iter().map(Path::to_string).collect();
    names.join(" ")
}

#[test]
fn lines_are_read_as_python_reads_them() {
    let syntax = Syntax::parse(concat!(
        "\u{feff}for step in steps:\r\n",
        "    if (rank == 0\r\n",
        "        and step):\r\n",
        "        log(\r",
        "            step)\r\n",
        "    elif loss < best:\r\n",
        "        print(step); save()\r\n",
        "    else:\r\n",
        "        break\r\n",
        "done()\r\n",
    ));
    let at = |line| syntax.statement(line).unwrap();
    assert_eq!([3, 5, 7].map(|line| at(line).line), [2, 4, 7]);
    assert_eq!(
        [4, 7, 9, 10].map(|line| at(line).guard),
        [Some(2), Some(6), Some(6), None]
    );
    assert_eq!((at(2).body_end, at(2).end, at(6).end), (5, 9, 9));
    assert_eq!(
        (&at(1).loops[..], &at(9).loops[..], &at(10).loops[..]),
        (&[1][..], &[1][..], &[][..])
    );
    assert!(at(9).jump.is_some() && at(7).invocations.len() == 2);
}

#[test]
fn conditions_and_comparisons_are_tested() {
    for (text, tested) in [
        (
            "if self.state['step'] > len(rows[i]):\n  pass",
            "self.state[\"step\"] rows i",
        ),
        ("for i in range(first, 12):\n  pass", "first"),
        ("x = a if b else c", "b"),
        ("stop = tired or anyone(other)", "tired"),
        ("full = free < 1", "free"),
        ("y = [x for x in xs if x > low]", "xs low"),
        (
            "if dist.get_rank() or path.exists():\n  pass\nimport torch.distributed as dist",
            "path",
        ),
        ("y = f(x)", ""),
    ] {
        assert_eq!(names(&only(text).tested), tested, "{text}");
    }
}

#[test]
fn a_decision_within_a_line_needs_a_call_that_depends_on_it() {
    for (text, expected) in [
        ("a or f()", Some(InLine::Choice)),
        ("None if a else f()", Some(InLine::Choice)),
        ("if a: f()", Some(InLine::Choice)),
        ("[f(x) for x in xs]", Some(InLine::Loop)),
        ("f() or a", None),
        ("f(a if b else c)", None),
    ] {
        assert_eq!(only(text).in_line, expected, "{text}");
    }
}

#[test]
fn writes_have_kinds() {
    for (text, expected) in [
        ("a, self.b = f()", "self.b Replaces, a Replaces"),
        ("a[i] = 1", "a Updates"),
        ("a.n += 1", "a.n Updates"),
        ("self.metric.update(x)", "self.metric CallsMethod"),
        ("with open(p) as f:\n  pass", "f Replaces"),
        ("y = metric.compute()", "y Replaces"),
        ("torch.save(x)\nimport torch", ""),
    ] {
        let writes = only(text).writes;
        let writes: Vec<String> = writes
            .iter()
            .map(|write| format!("{} {:?}", write.path, write.kind))
            .collect();
        assert_eq!(writes.join(", "), expected, "{text}");
    }
}

#[test]
fn variables_belong_to_the_function_that_assigns_them() {
    let syntax = Syntax::parse(
        "def f(a, *, b=1):\n  global g\n  g = c = 1\n  def h():\n    if a and c and g and b:\n      pass\n",
    );
    let test = syntax.tests().next().unwrap();
    let locals: Vec<bool> = test.paths.iter().map(|&(_, is_local)| is_local).collect();
    assert_eq!(locals, [true, true, false, true]);
}

#[test]
fn deep_and_broken_code_is_no_trouble() {
    let deep = format!(
        "x = {}1{}\nif x:\n  pass",
        "f(".repeat(20_000),
        ")".repeat(20_000)
    );
    assert_eq!(Syntax::parse(&deep).tests().count(), 1);
    assert!(Syntax::parse("if (:\n\0 def").statement(9).is_none());
}
