// What a run meets on a cluster: limits, launchers, and a network file system.
#include "parallel/comm/host_share.h"
#include "tests/commands/train/small_run.h"

namespace titanite::test {

TEST_CASE("cluster: the least limit of a control group or one above it counts, in either version") {
    const Scratch root;
    root.write("proc/self/cgroup",
               "7:cpu,cpuacct:/slurm/job_1\n4:memory:/slurm/job_1/step_0\n1:name=systemd:/\n0::/\n");
    root.write("sys/fs/cgroup/memory/slurm/job_1/memory.limit_in_bytes", "5000000\n");
    root.write("sys/fs/cgroup/memory/slurm/job_1/step_0/memory.limit_in_bytes", "9223372036854771712\n");
    root.write("sys/fs/cgroup/memory/slurm/job_2/memory.limit_in_bytes", "1000\n");
    for (const auto& [group, quota] : {std::pair{"slurm", "300000"}, {"slurm/job_1", "-1"}}) {
        root.write(fs::path("sys/fs/cgroup/cpu,cpuacct") / group / "cpu.cfs_quota_us", quota);
        root.write(fs::path("sys/fs/cgroup/cpu,cpuacct") / group / "cpu.cfs_period_us", "100000");
    }
    CHECK(host_limits(root.path()).bytes == 5e6);
    CHECK(host_limits(root.path()).cores == 3);

    root.write("proc/self/cgroup", "0::/a/b\n");
    root.write("sys/fs/cgroup/a/memory.max", "7000000\n");
    root.write("sys/fs/cgroup/a/b/memory.max", "max\n");
    root.write("sys/fs/cgroup/a/b/cpu.max", "150000 100000\n");
    CHECK(host_limits(root.path()).bytes == 7e6);
    CHECK(host_limits(root.path()).cores == 1.5);
}

#ifndef __SANITIZE_ADDRESS__  // which reserves terabytes
TEST_CASE_FIXTURE(SmallRun, "cluster: under ulimit -v a run keeps within the limit, or names it") {
    const Words limited = wrapped_in(scratch, "ulimit -v 4000000; exec $program \"$@\"");
    check_refused(words("--steps 1 --max-memory 8"), {"ulimit -v", "3.8 GiB"}, 1, limited);
    succeed(words("--steps 1"), 1, limited);
}
#endif

TEST_CASE("cluster: --help and --version need no MPI") {
    for (const Words& job :
         {words_of("SLURM_STEP_ID=0 SLURM_PROCID=1 SLURM_NTASKS=4"), words_of("PMI_FD=99 PMI_SIZE=2")}) {
        check_mentions(succeed({"--version"}, 1, job).out, {"commit: "});
        check_mentions(succeed({"train", "--help"}, 1, job).out, {"--model"});
    }
    CHECK(succeed({"--version"}, 2).out == succeed({"--version"}).out);
}

TEST_CASE_FIXTURE(SmallRun, "cluster: ~ in a config file is the home folder") {
    scratch.copy(kept / "model", "model");
    scratch.copy(kept / "data.jsonl", "~data [1].jsonl");
    const fs::path config =
        scratch.write("my.toml", "model = '~/model'\ndata = ['~/~data [1].jsonl']\nout = '~/run'\nsteps = 1");
    succeed({"train", "--config", config}, 1, {"HOME=" + scratch.path().string()});
    CHECK(fs::exists(out / "model"));
}

// The second host is this one again, and it is cut off by stopping its rank and the daemon that speaks for it.
TEST_CASE_FIXTURE(SmallRun, "cluster: a host that is cut off is named, and mpirun does not wait for it") {
    const fs::path agent =
        scratch.write("agent", "#!/bin/sh\nwhile [ \"${1#-}\" != \"$1\" ]; do shift; done; shift; exec sh -c \"$*\"\n");
    fs::permissions(agent, fs::perms::owner_all);
    const Words hosts = wrapped_in(
        scratch, fmt::format("exec mpirun --allow-run-as-root --mca plm_rsh_agent {} --mca pml ob1 --mca btl self,tcp "
                             "--mca btl_tcp_if_include lo "
                             "--mca oob_tcp_if_include lo --bind-to none --host localhost,127.0.0.2 "
                             "sh -c 'echo $$ $PPID > {}$OMPI_COMM_WORLD_RANK; exec \"$@\"' sh $program \"$@\"",
                             agent.string(), (scratch / "ids").string()));
    LiveRun run(words(endless + "--timeout 4"), 1, hosts);
    await_steps(run, 1);
    const Words cut_off = words_of(read_file(scratch / "ids1"));
    REQUIRE(cut_off[1] != words_of(read_file(scratch / "ids0"))[1]);
    for (const std::string& id : cut_off) kill(std::stoi(id), SIGSTOP);
    const Outcome outcome = run.finish();
    for (const std::string& id : cut_off) kill(std::stoi(id), SIGKILL);
    CHECK(outcome.status != 0);
    check_mentions(outcome.errors, {"waiting for rank 1, from which there is no answer"});
}

// Each rank has a folder of its own, and the test brings it the other's files late, as NFS does.
TEST_CASE_FIXTURE(SmallRun, "cluster: a checkpoint is saved and resumed by hosts that see each other's files late") {
    const fs::path other = scratch / "run1";
    const Words hosts =
        wrapped_in(scratch, fmt::format("exec $program \"$@\" --out {}${{OMPI_COMM_WORLD_RANK#0}}", out.string()));
    const auto be_late = [] { std::this_thread::sleep_for(std::chrono::milliseconds(500)); };
    LiveRun first(words("--steps 3 --time-limit 0"), 2, hosts);
    first.await_path(out / "unfinished");
    be_late();
    scratch.write("run1/unfinished", "");
    const fs::path shard = "checkpoints/.step-1.partial/rank-00001.safetensors";
    first.await_path(other / shard);
    first.await_path(out / shard.parent_path());
    be_late();
    fs::rename(other / shard, out / shard);
    REQUIRE_MESSAGE(first.finish().status == 0, first.errors());

    fs::remove_all(other);
    LiveRun second(words("--steps 3 --resume"), 2, hosts);
    for (int turn = 0; turn < 4; turn++) be_late();  // the ranks say nothing until both have seen the checkpoint
    fs::create_directory_symlink(out, other);
    check_mentions(second.finish().errors, {"resuming after step 1"});
    check_as_unbroken("--steps 3", 2);
}

}  // namespace titanite::test
