use super::*;

fn names(folder: &Path) -> Vec<String> {
    let entries =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let mut names =
        Vec::from_iter(entries.map(|name| name.splitn(4, '-').last().unwrap().to_owned()));
    names.sort();
    names
}

#[test]
fn files_around_an_incident_outlast_newer_ones() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("mine.ingcap"), [0; 9000]).unwrap();
    let mut store = Store::create(Some(folder.path()), Some(5000), false, None).unwrap();
    for number in 1..=20 {
        store.write_all(&[0; 1000]).unwrap();
        if number == 4 {
            store.mark_incident();
        }
        assert!(store.wants_next_file() && store.bytes_kept() <= 5000);
        store.next_file();
    }
    let kept = ["000003", "000004-oom", "000005", "000019", "000020", "mine"];
    assert_eq!(names(folder.path()), kept.map(|stem| format!("{stem}.ingcap")));

    drop(store);
    let restarted = Store::create(Some(folder.path()), Some(5000), false, None).unwrap();
    assert_eq!(restarted.bytes_kept(), 5000);
    assert!(Store::create(Some(folder.path()), Some(5000), false, None).is_err());
}

#[test]
fn a_capture_is_replaced_only_by_force() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.ingcap");
    fs::write(&path, "precious").unwrap();
    let refusal = Store::create(Some(&path), None, false, None).err().unwrap();
    assert!(refusal.to_string().contains("--force"));
    assert_eq!(fs::read(&path).unwrap(), b"precious");
    let forced = || Store::create(Some(&path), None, true, None).unwrap();
    forced().discard();
    assert_eq!(fs::read(&path).unwrap(), b"precious");
    let mut store = forced();
    store.replace_old();
    store.write_all(b"new").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"new");
    assert_eq!(names(folder.path()), ["run.ingcap"]);
}

/// Twenty thousand live tensors make a checkpoint of over a third of the folder.
#[test]
fn a_large_checkpoint_neither_spins_the_files_nor_costs_the_oom() {
    let folder = tempfile::tempdir().unwrap();
    let store = Store::create(Some(folder.path()), Some(128 << 10), false, None).unwrap();
    let mut writer = ingcap::Writer::new(store.clone(), 1, Default::default()).unwrap();
    let mut step = |blocks: std::ops::Range<u64>, op| {
        for block in blocks {
            let size = 1 + block.wrapping_mul(0x9e37_79b9_7f4a_7c15) % 999_983;
            writer
                .event(&ingcap::Event { op, address: block << 20, size, ..Default::default() })
                .unwrap();
        }
        writer.flush().unwrap();
        let is_full = store.wants_next_file();
        if is_full {
            writer.rotate(store.clone()).unwrap();
            store.next_file();
        }
        is_full
    };
    step(0..20_000, ingcap::Op::Alloc);
    store.mark_incident();
    step(0..1, ingcap::Op::Oom);
    assert!((0..50).all(|_| !step(0..0, ingcap::Op::Alloc)), "it went on to a new file while idle");
    let rotations = (0..20).filter(|_| step(0..20_000, ingcap::Op::Alloc)).count();
    assert!(rotations >= 10 && names(folder.path()).contains(&"000002-oom.ingcap".into()));
    assert!(names(folder.path()).len() <= 3);
}
