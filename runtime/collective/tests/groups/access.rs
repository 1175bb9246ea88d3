use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};

use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};
use shoal_core::{Epoch, WorkerId};
use shoal_transport::Key;

use crate::job::{Job, open};

#[test]
fn a_wrong_key_makes_no_link() {
    for encrypt in [true, false] {
        let groups = [1, 2].map(|id| open(id, id, &Key::generate(), encrypt));
        let job = Job::of(groups.into());
        assert!(job.groups[0].1.barrier().unwrap_err().to_string().contains("lost rank 1"));
    }
}

#[test]
fn a_call_meant_for_an_earlier_process_is_refused() {
    let key = Key::generate();
    let mut job = Job::of(vec![open(1, 1, &key, true), open(2, 2, &key, true)]);
    job.membership.members[1].id = WorkerId(3);
    job.membership.epoch = Epoch(2);
    let caller = &job.groups[0].1;
    caller.regroup(&job.membership).unwrap();
    assert!(caller.barrier().unwrap_err().to_string().contains("lost rank 1"));
}

#[test]
fn garbage_and_idle_callers_do_no_harm() {
    let mut job = Job::new(&[0, 1], true);
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut idle = Vec::new();
    for address in job.groups.iter().map(|(_, group)| group.contact().address) {
        idle.extend((0..150).map(|_| TcpStream::connect(address).unwrap()));
        for len in [5, 100, 70_000] {
            let mut socket = TcpStream::connect(address).unwrap();
            let _ = socket.write_all(&(0..len).map(|_| random.random()).collect::<Vec<u8>>());
            let _ = socket.shutdown(std::net::Shutdown::Write);
            let _ = socket.read_to_end(&mut Vec::new());
        }
    }
    job.check_sum::<u32>(1000, false);
}

/// The first rank dials through a relay, which keeps what it sends.
#[test]
fn data_is_unreadable_on_the_wire_unless_encryption_is_off() {
    const SECRET: &[u8; 16] = b"a gradient here!";
    for encrypt in [true, false] {
        let key = Key::generate();
        let mut job = Job::of(vec![open(1, 1, &key, encrypt), open(2, 2, &key, encrypt)]);
        let relay = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        let real = std::mem::replace(
            &mut job.membership.members[1].contact.address,
            relay.local_addr().unwrap(),
        );
        (job.membership.epoch, job.membership.links_from) = (Epoch(2), Epoch(2));
        job.groups.iter().for_each(|(_, group)| group.regroup(&job.membership).unwrap());
        let recorder = std::thread::spawn(move || {
            let (mut near, mut far) =
                (relay.accept().unwrap().0, TcpStream::connect(real).unwrap());
            let (mut back_from, mut back_to) =
                (far.try_clone().unwrap(), near.try_clone().unwrap());
            std::thread::spawn(move || std::io::copy(&mut back_from, &mut back_to));
            let (mut seen, mut block) = (Vec::new(), [0; 4096]);
            while let Ok(count @ 1..) = near.read(&mut block) {
                seen.extend_from_slice(&block[..count]);
                far.write_all(&block[..count]).unwrap();
            }
            seen
        });
        job.all(|group| group.broadcast(&mut SECRET.clone(), 0));
        drop(job);
        assert_eq!(recorder.join().unwrap().windows(16).any(|window| window == SECRET), !encrypt);
    }
}
