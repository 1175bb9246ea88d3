//! The Tables promise. `shoal-tables` panics on any bit that differs from one process's.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};
use shoal_e2e::local::{Run, send};

fn start(mut spec: Value, faults: &str, words: &str) -> Run {
    spec["env"] = json!({"SHOAL_FAULTS": faults});
    if spec["workers"].is_null() {
        spec["workers"] = json!({"replicas": 2});
    }
    Run::program("shoal-tables", spec, words)
}

fn on(servers: u32) -> Value {
    json!({"embedding": {"servers": servers}})
}

/// The final status, once no row was wrong and every fault has struck.
#[track_caller]
fn is_right(mut run: Run, faults: usize) -> (Value, String) {
    let status = if faults == usize::MAX { run.finish() } else { run.succeeds() };
    let log = run.log();
    assert!(log.contains("is right") && !log.contains("panicked") && !log.contains("error"));
    assert!(faults == usize::MAX || struck(&run) >= faults, "{log}");
    (status, log)
}

fn struck(run: &Run) -> usize {
    let files = fs::read_dir(run.path().join(".shoal/probe/latest")).unwrap().flatten();
    files.filter(|file| file.file_name().to_string_lossy().starts_with("fault-")).count()
}

fn finishes(run: Run) -> (Value, String) {
    is_right(run, usize::MAX)
}

#[track_caller]
fn await_settled(run: &Run, servers: u64, copies: u64) -> Value {
    let since =
        run.await_status("a step", |status| status["step"].as_u64() > Some(0))["step"].as_u64();
    run.await_status("the shards to settle", |status| {
        let tables = &status["embedding"];
        let counts = ["readyServers", "copies", "movingShards"].map(|name| tables[name].as_u64());
        counts == [servers, copies, 0].map(Some) && status["step"].as_u64() > since
    })
}

fn annexes(run: &Run) -> Vec<PathBuf> {
    let folders = fs::read_dir(run.path().join(".shoal/probe/latest/tables")).into_iter().flatten();
    let mut folders: Vec<_> = folders.map(|folder| folder.unwrap().path()).collect();
    folders.sort();
    folders
}

#[test]
fn caches_of_every_size_change_no_bit() {
    for (cache, flags) in [(0, ""), (1, ""), (40, "--transport=tcp"), (1_000_000_000, "")] {
        let (_, log) =
            is_right(start(on(2), "", &format!("{flags} -- --steps=60 --cache={cache}")), 0);
        let line = log.lines().find(|line| line.contains("\"plain\" is right")).unwrap();
        let numbers: Vec<u64> = line.split(' ').filter_map(|word| word.parse().ok()).collect();
        let [hits, misses, swaps] = numbers[..] else { panic!("{line}") };
        match cache {
            0 => assert!(hits == 0),
            1 => assert!(hits > 0 && misses > hits, "a batch is larger than this cache"),
            40 => assert!(hits > 5 * misses && swaps > 0, "{line}"),
            _ => assert!(hits > 10 * misses && swaps == 0, "{line}"),
        }
    }
}

#[test]
fn a_worker_dies_at_every_call_of_a_step_with_a_warm_cache_or_with_the_rows_themselves() {
    for (spec, every) in [(on(2), 1), (json!({}), 1), (on(1), 3), (json!({}), 3)] {
        // Each of the two tables' ticks takes five calls, and the checkpoint two.
        let calls = (1..=10 * every + 2).step_by(every);
        let faults: Vec<_> =
            calls.map(|call| format!("rank={},step={},call={call}", call % 3, 3 * call)).collect();
        let (mut spec, steps) = (spec, every * (30 * every + 10));
        spec["workers"] = json!({"replicas": 3});
        let run = start(
            spec,
            &faults.join(";"),
            &format!("-- --steps={steps} --every={every} --cache=100 --step-ms=0"),
        );
        let (status, log) = is_right(run, faults.len());
        assert!(
            status["lostSteps"].as_u64() <= Some(faults.len() as u64)
                && !log.contains("rows are lost")
        );
    }
}

#[test]
fn a_server_dies_in_a_lookup_or_a_push_and_no_step_is_lost() {
    let run = start(on(3), "server=0,during=lookup,call=9", "-- --cache=30");
    run.await_status("a restart", |status| status["restarts"] == 1);
    await_settled(&run, 3, 2);
    // It has been copied to again, so another may go.
    send(run.server(1), Signal::KILL);
    run.await_status("a restart", |status| status["restarts"] == 2);
    await_settled(&run, 3, 2);
    assert_eq!(finishes(run).0["recoveries"], 0);
    for call in [1, 30, 31] {
        let run = start(
            on(2),
            &format!("server=1,during=push,call={call}"),
            "--transport=tcp -- --steps=60",
        );
        assert_eq!(is_right(run, 1).0["recoveries"], 0);
    }
}

#[test]
fn servers_go_from_1_to_3_to_2_through_deaths_in_the_middle_of_moves() {
    let faults = "server=1,during=taking,call=40;server=2,during=giving,call=3";
    let run = start(on(1), faults, "-- --cache=50 --load=30000");
    await_settled(&run, 1, 1);
    for (servers, deaths) in [(3, 1), (2, 2)] {
        run.shoal(&format!("scale probe --local --servers {servers}")).unwrap();
        shoal_e2e::until("the death", || struck(&run) >= deaths);
        await_settled(&run, servers, 2);
    }
    shoal_e2e::until("the third server to go", || {
        run.processes()
            .iter()
            .filter(|it| it.env.get("SHOAL_ROLE").is_some_and(|it| it == "server"))
            .count()
            == 4
    });
    let (status, _) = finishes(run);
    assert!(status["recoveries"] == 0 && status["lostSteps"] == 0);
}

#[test]
fn a_frozen_server_is_replaced_unless_it_has_the_last_copy() {
    for servers in [2, 1] {
        let mut spec = on(servers);
        spec["failurePolicy"] = json!({"heartbeatTimeoutSeconds": 1});
        let run = start(spec, "", "");
        await_settled(&run, servers.into(), servers.into());
        let frozen = run.server(0);
        send(frozen, Signal::STOP);
        if servers == 1 {
            let status = run.await_status("the wait", |status| status["waitingFor"] == "Servers");
            assert!(status["message"].as_str().unwrap().contains("probe-server-0"));
            let since = std::time::Instant::now();
            shoal_e2e::until("several timeouts to pass", || since.elapsed().as_secs() >= 3);
            assert_eq!(run.server(0), frozen);
            send(frozen, Signal::CONT);
        } else {
            run.await_status("the expulsion", |status| status["lastFailure"].is_object());
        }
        await_settled(&run, servers.into(), servers.into());
        assert_eq!(finishes(run).0["recoveries"], 0);
    }
}

#[test]
fn checkpoints_taken_in_full_flight_restore_on_any_number_of_servers() {
    let mut spec = on(2);
    spec["checkpoint"] = json!({"everySeconds": 1, "keep": 2});
    let mut run = start(spec, "server=1,during=checkpoint,call=20", "-- --step-ms=5 --load=100000");
    let has_increments = |run: &Run| {
        annexes(run).iter().filter(|it| it.to_string_lossy().contains("increment")).count() >= 2
    };
    shoal_e2e::until("two increments", || has_increments(&run));
    let status = await_settled(&run, 2, 2);
    assert!(status["restarts"] == 1 && status["storageError"].is_null());
    // With both copies gone, workers and tables go back together.
    [0, 1].map(|index| run.server(index)).into_iter().for_each(|pid| send(pid, Signal::KILL));
    run.await_log("going on from the checkpoint");
    await_settled(&run, 2, 2);
    let step = run.finish()["step"].as_u64().unwrap();
    assert!(run.log().contains("rows are lost") && !run.log().contains("panicked"));
    fs::remove_file(run.path().join("finish")).unwrap();
    let program = shoal_e2e::program("shoal-tables");
    for (servers, more) in [(3, 10), (0, 20), (1, 30)] {
        let flags = format!("--name=probe --resume -n 2 --servers={servers}");
        run = run.again(&format!(
            "{flags} -- {} --load=100000 --cache=9000 --ahead=0 --steps={}",
            program.display(),
            step + more
        ));
        run.succeeds();
        assert!(
            run.log().contains(&format!("from step {} on", step + more - 10))
                && !run.log().contains("panicked")
        );
    }
}

#[test]
fn a_damaged_file_of_rows_is_named_and_passed_over() {
    for servers in [2, 0] {
        let program = shoal_e2e::program("shoal-tables");
        let words = |steps| {
            format!(
                "--name=probe --resume -n 2 --servers={servers} -- {} --steps={steps}",
                program.display()
            )
        };
        let mut run = Run::start(words(5).split(' ')).again(&words(10));
        run.succeeds();
        let file = fs::read_dir(annexes(&run).pop().unwrap()).unwrap().next().unwrap().unwrap();
        let mut bytes = fs::read(file.path()).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(file.path(), bytes).unwrap();
        assert!(run.shoal("export probe --local --out out").is_ok());
        let (_, log) = is_right(run.again(&words(15)), 0);
        assert!(
            log.contains(&format!("{} does not match its checksum", file.file_name().display()))
        );
        assert!(log.contains("from step 5 on"));
    }
}

#[test]
fn a_table_of_four_times_the_budget_trains_moves_and_is_saved_within_it() {
    let spec = json!({"workers": {"replicas": 1}, "embedding": {"servers": 1, "copies": 1, "memoryMiB": 96}});
    // A row has 128 values and twice as many numbers of state.
    let run = start(spec, "", "-- --dim=128 --load=270000 --ids=1000000 --step-ms=0");
    let status = run.await_status("steps", |status| status["step"].as_u64() > Some(150));
    let bytes = |name: &str| status["embedding"][name].as_u64().unwrap();
    assert!(bytes("memoryBytes") + bytes("diskBytes") > 4 * (96 << 20));
    run.shoal("scale probe --local --servers 2").unwrap();
    await_settled(&run, 2, 1);
    let servers = [0, 1].map(|index| run.server(index));
    run.shoal("suspend probe --local").unwrap();
    let mut peaks = [0u64; 2];
    while let Ok(status) = servers
        .iter()
        .map(|pid| fs::read_to_string(format!("/proc/{}/status", pid.as_raw_pid())))
        .collect::<Result<Vec<_>, _>>()
    {
        let kib = |status: &str, field| -> Option<u64> {
            let line = status.lines().find_map(|line| line.strip_prefix(field))?;
            line.trim().strip_suffix(" kB")?.parse().ok()
        };
        // The code of a release build takes 14 MiB, and that of this one far more.
        let peak = |status| Some(kib(status, "VmHWM:")? - kib(status, "RssFile:")? + (14 << 10));
        peaks
            .iter_mut()
            .zip(&status)
            .for_each(|(most, status)| *most = peak(status).unwrap_or(*most));
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    assert!(peaks.iter().all(|&kib| (40 << 10..96 << 10).contains(&kib)), "{peaks:?}");
    run.await_status("the suspension", |status| status["phase"] == "Suspended");
    run.shoal("resume probe --local").unwrap();
    await_settled(&run, 2, 1);
    finishes(run);
}

#[test]
fn a_full_server_refuses_by_name_and_one_that_is_nearly_full_gets_company() {
    let spec = |servers, most: u32| {
        json!({"workers": {"replicas": 1}, "failurePolicy": {"maxRestarts": 0},
        "embedding": {"servers": servers, "maxServers": most, "copies": 1, "memoryMiB": 64, "diskMiB": 0}})
    };
    let status = start(spec(1, 1), "", "-- --dim=64 --load=40000")
        .fails_with("cannot add rows to table \"plain\"");
    assert!(status["message"].as_str().unwrap().contains("is full, in pod probe-server-0"));

    let run = start(spec(1, 3), "", "-- --dim=64 --load=17000 --ids=100");
    assert_eq!(await_settled(&run, 2, 1)["embedding"]["servers"], 2);
    run.shoal("scale probe --local --servers 2").unwrap();
    run.await_status("the new number", |status| status["embedding"]["specifiedServers"] == 2);
    assert_eq!(finishes(run).0["embedding"]["servers"], 2);

    let run = start(spec(3, 3), "", "-- --dim=64 --load=24000 --ids=100");
    await_settled(&run, 3, 1);
    run.shoal("scale probe --local --servers 1").unwrap();
    run.await_status("the refusal", |status| {
        status["message"].as_str().unwrap().contains("would not fit on 1 server")
    });
    run.shoal("scale probe --local --servers 3").unwrap();
    assert!(await_settled(&run, 3, 1)["embedding"]["error"].is_null());
    assert_eq!(finishes(run).0["restarts"], 0);
}
