//! Chains of branches and loops. Those that need recorded values run real ranks, in
//! `tests/recording/test_chain.py`.

use crate::testing::Scenario;

/// The line and the text of each link, where rank 2 is the odd one.
fn chain(source: &'static str, usual: &str, odd: &str) -> Vec<(u32, String)> {
    let report = Scenario::new(&[usual, usual, odd]).source(source).report();
    assert_eq!(report.findings[0].culprit_ranks, [2]);
    let links = report.findings[0].chain.iter();
    links
        .map(|link| (link.cause.line, link.text.clone()))
        .collect()
}

fn lines(chain: &[(u32, String)]) -> Vec<u32> {
    chain.iter().map(|&(line, _)| line).collect()
}

#[test]
fn a_branch_whose_ways_meet_again_is_passed_over() {
    let source = "if rank == 2:\n    print(x)\nif ready:\n    all_reduce(x)\nbarrier()\n";
    let found = chain(
        source,
        "0>1 1>3 3>4 all_reduce blocked",
        "0>1 1>2 2>3 3>5 barrier blocked",
    );
    let text = "the condition was false on rank 2, and true on ranks 0-1";
    assert_eq!(found, [(3, text.into())]);
}

#[test]
fn what_a_condition_reads_leads_to_the_branch_that_wrote_it() {
    let source = "if missing:\n    ready = False\nif ready:\n    all_reduce(x)\nbarrier()\n";
    let found = chain(
        source,
        "0>1 1>3 3>4 all_reduce blocked",
        "0>1 1>2 2>3 3>5 barrier blocked",
    );
    assert_eq!(lines(&found), [3, 1]);
    assert!(found[1].1.ends_with("which changed `ready`"));
}

#[test]
fn a_write_that_was_replaced_explains_nothing() {
    let source =
        "if missing:\n    ready = False\nready = poll()\nif ready:\n    all_reduce(x)\nbarrier()\n";
    let found = chain(
        source,
        "0>1 1>3 3>4 4>5 all_reduce blocked",
        "0>1 1>2 2>3 3>4 4>6 barrier blocked",
    );
    assert_eq!(lines(&found), [4]);
}

#[test]
fn a_result_leads_into_the_function_that_returned_it() {
    let source = concat!(
        "def first():\n",
        "    if missing:\n",
        "        return 0\n",
        "    return 4\n",
        "for step in range(first(), 5):\n",
        "    all_reduce(x)\n",
        "barrier()\n",
    );
    let usual = "0>5 0>2 2>4 4>0 5>6 all_reduce 6>5 5>7 barrier blocked";
    let odd = "0>5 0>2 2>3 3>0 5>6 all_reduce 6>5 5>6 all_reduce blocked";
    assert_eq!(lines(&chain(source, usual, odd)), [5, 2]);
}

#[test]
fn without_the_source_the_branch_is_still_found() {
    let found = chain("", "0>1 1>2 all_reduce blocked", "0>1 1>3 barrier blocked");
    let text = "rank 2 went to line 3, and ranks 0-1 went to line 2";
    assert_eq!(found, [(1, text.into())]);
}
