#include "commands/train/run_folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <thread>

#include "core/checksum.h"
#include "core/json.h"
#include "core/log.h"
#include "core/publish.h"
#include "core/stopwatch.h"

namespace titanite {
namespace {

constexpr const char* checkpoints_folder = "checkpoints";
constexpr const char* record_file = ".saved";  // of the folders that this run wrote, and so may replace
constexpr double seconds_to_let_go = 3;        // ranks outlive a killed mpirun by a second or two
constexpr double seconds_to_be_seen = 10;

// With --resume, the user may have put a config there, or made a place for checkpoints.
void check_holds_no_run(const RunSettings& settings, const RunFiles& files) {
    const fs::path out = settings.out;
    std::vector<fs::path> paths{out / metrics_file, out / "model", out / "adapter"};
    if (files.writes_skipped) paths.push_back(out / "skipped.jsonl");
    if (!settings.resume) paths.insert(paths.end(), {out / "config.toml", out / checkpoints_folder});
    std::error_code unreadable;
    if (!fs::is_empty(out / unfinished_file, unreadable)) paths.push_back(out / unfinished_file);
    for (const fs::path& path : paths) {
        if (!fs::exists(fs::symlink_status(path, unreadable))) continue;
        throw InputError(
            "--out {} already holds a run (it has {}){}choose another folder", settings.out, path.filename().string(),
            settings.resume ? ", but no checkpoint to go on from; " : "; pass --resume to go on with it, or ");
    }
}

bool holds_an_attempt(const fs::path& out) {
    std::error_code absent;
    return fs::is_empty(out / unfinished_file, absent) || std::ranges::any_of(checkpoint_steps(out), [&](int64_t step) {
               return !is_absent(checkpoint_path(out, step) / manifest_file);
           });
}

// By any path, and through any kind of link.
bool lies_in(const fs::path& path, const fs::path& place) {
    std::error_code absent;
    for (fs::path above = fs::canonical(path, absent); above.has_relative_path(); above = above.parent_path()) {
        if (fs::equivalent(above, place, absent)) return true;
    }
    return false;
}

void check_spares_inputs(const RunSettings& settings, const RunFiles& files) {
    const fs::path out = settings.out;
    std::vector<fs::path> inputs = files.other_inputs;
    inputs.insert(inputs.begin(), files.model);
    std::error_code absent;
    for (const fs::directory_entry& file : fs::directory_iterator(files.model, absent)) {
        if (file.is_symlink()) inputs.push_back(file);
    }
    std::vector<fs::path> outputs{out / "model", out / metrics_file};
    if (files.writes_adapter) outputs.push_back(out / "adapter");
    if (files.writes_skipped) outputs.push_back(out / "skipped.jsonl");
    for (const int64_t step : checkpoint_steps(out)) outputs.push_back(checkpoint_path(out, step));
    for (const fs::path& output : outputs) {
        for (const fs::path& input : inputs) {
            if (!fs::exists(output, absent) || !lies_in(input, output)) continue;
            throw InputError("--out {}: the run reads {}, and would replace {}; choose another folder", settings.out,
                             input.string(), output.string());
        }
    }
}

void check_can_be_written(const fs::path& out) {
    const fs::path existing = nearest_existing(out);
    if (!fs::is_directory(existing))
        throw InputError("--out {}: {} is a file, not a folder", out.string(), existing.string());
    if (access(existing.c_str(), W_OK) != 0)
        throw InputError("--out {}: {} is not writable", out.string(), existing.string());
}

// Returns the first damage that any rank found, or else nothing. What cannot be read now may be whole, and so is an
// error: to pass over it would throw its steps away.
std::string first_damage(const World& world, const std::function<void()>& look) {
    std::string damage;
    world.together([&] {
        try {
            look();
        } catch (const DamageError& error) {
            damage = error.what();
        } catch (const InputError& error) {
            throw InputError("--resume: {}", error.what());
        }
    });
    for (const std::string& found : world.all_gather(damage)) {
        if (!found.empty()) return found;
    }
    return {};
}

// Rank 0 says which files are there. The others wait until they see those too, and all share out the reading.
std::string find_damage(const fs::path& folder, int64_t step, const World& world, std::optional<Manifest>& manifest) {
    std::string missing = first_damage(world, [&] {
        if (world.rank() != 0) return;
        manifest = Manifest::read(folder);
        if (manifest->step != step)
            throw DamageError("{}: it is of step {}", (folder / manifest_file).string(), manifest->step);
        for (const FileRecord& file : manifest->all_files()) file.expect_in(folder);
    });
    if (!missing.empty()) return missing;
    return first_damage(world, [&] {
        const auto await = [&](const std::string& name) {
            if (!appears(folder / name, longest_nfs_delay))
                throw InputError("this rank does not see {}; all hosts must share --out", (folder / name).string());
        };
        await(manifest_file);
        if (!manifest) manifest = Manifest::read(folder);
        const std::vector<FileRecord> files = manifest->all_files();
        for (const FileRecord& file : files) await(file.name);
        for (size_t i = world.rank(); i < files.size(); i += world.size()) files[i].verify(folder);
    });
}

// Of its files' names and content. Empty if it is anything but a folder of files that can be read.
std::string fingerprint_folder(const fs::path& folder) {
    if (!fs::is_directory(fs::symlink_status(folder))) return "";
    std::vector<fs::path> files;
    try {
        for (const fs::directory_entry& entry : fs::recursive_directory_iterator(folder)) {
            if (!entry.is_directory()) files.push_back(entry);
        }
        std::sort(files.begin(), files.end());
        Checksum names;
        for (const fs::path& file : files) names.add(file.lexically_relative(folder).string());
        return names.text() + fingerprint(files);
    } catch (const std::exception&) {
        return "";
    }
}

}  // namespace

fs::path create_out_folder(const fs::path& folder) {
    std::error_code error;
    fs::create_directories(folder, error);
    if (error) throw InputError("--out {}: cannot create it: {}", folder.string(), error.message());
    return folder;
}

fs::path checkpoint_path(const fs::path& out, int64_t step) {
    return out / checkpoints_folder / fmt::format("step-{}", step);
}

fs::path nearest_existing(const fs::path& path) {
    std::error_code unreadable;
    fs::path existing = fs::absolute(path);
    while (!fs::exists(existing, unreadable)) existing = existing.parent_path();
    return existing;
}

std::vector<int64_t> checkpoint_steps(const fs::path& out) {
    const fs::path folder = out / checkpoints_folder;
    if (is_absent(folder)) return {};
    std::vector<int64_t> steps;
    std::error_code error;
    for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
        const std::string name = entry.path().filename();
        const int64_t step = std::strtoll(name.c_str() + (name.find('-') + 1), nullptr, 10);
        if (step > 0 && checkpoint_path(out, step).filename() == name) steps.push_back(step);
    }
    if (error) throw InputError("{}: cannot list it: {}", folder.string(), error.message());
    std::sort(steps.rbegin(), steps.rend());
    return steps;
}

RunFolder::RunFolder(const RunSettings& settings, RunFiles files, const World& world)
    : settings_(settings), files_(std::move(files)), world_(world), out_(settings.out) {
    if (world.rank() != 0) return;
    if (std::error_code unreadable; fs::exists(out_ / manifest_file, unreadable))
        throw InputError("--out {}: this is a checkpoint; give its run's folder, two levels up", out_.string());
    check_can_be_written(out_);
    check_spares_inputs(settings, files_);
    if (settings.resume && holds_an_attempt(out_)) {
        lock();
        return;
    }
    check_holds_no_run(settings, files_);
    if (const std::vector<int64_t> steps = checkpoint_steps(out_); !steps.empty()) {
        throw InputError("--out {}: {} is not a checkpoint of titanite's; choose another folder", out_.string(),
                         checkpoint_path(out_, steps[0]).string());
    }
}

RunFolder::~RunFolder() {
    if (lock_ >= 0) close(lock_);
}

// The system lets go of the lock when the process ends, however it does, so none is ever stale.
void RunFolder::lock() {
    const fs::path path = out_ / ".lock";
    lock_ = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    for (const Stopwatch clock; lock_ < 0 || flock(lock_, LOCK_EX | LOCK_NB) != 0;) {
        if (errno != EWOULDBLOCK) {
            return log::warning(fmt::format("{}: cannot lock it ({}), so make sure that no other run uses this folder",
                                            path.string(), std::generic_category().message(errno)));
        }
        if (clock.seconds() > seconds_to_let_go)
            throw InputError("--out {} is in use by another run; end that one, or choose another folder",
                             out_.string());
        std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
}

std::optional<Manifest> RunFolder::find_checkpoint() {
    if (!settings_.resume) return std::nullopt;
    const Stopwatch clock;
    const std::vector<int64_t> steps = world_.rank() == 0 ? checkpoint_steps(out_) : std::vector<int64_t>();
    for (size_t i = 0;; i++) {
        const int64_t step = world_.all_gather_values(i < steps.size() ? steps[i] : 0)[0];  // as rank 0 sees it
        if (step == 0) break;
        const fs::path folder = checkpoint_path(out_, step);
        std::optional<Manifest> manifest;
        const std::string damage = find_damage(folder, step, world_, manifest);
        if (damage.empty()) {
            log::note(fmt::format("checked {} in {:.3f} s", folder.string(), clock.seconds()));
            resumes_ = true;
            return manifest;
        }
        log::warning(fmt::format("skipping the damaged checkpoint of step {}: {}", step, damage));
        damaged_.push_back(step);
    }
    for (const char* name : {"model", "adapter"}) {
        if (world_.rank() != 0 || is_absent(out_ / name)) continue;
        throw InputError(
            "--out {} has no whole checkpoint, and a new run would replace {}; move that, or choose another folder",
            out_.string(), (out_ / name).string());
    }
    log::note(fmt::format("{} has no whole checkpoint, so the run starts at step 1", out_.string()));
    return std::nullopt;
}

void RunFolder::open() {
    if (std::exchange(is_open_, true)) return;
    if (world_.rank() == 0) {
        create_out_folder(out_);
        if (lock_ < 0) {
            lock();
            check_holds_no_run(settings_, files_);  // another may have come and gone since this one looked
        }
        if (is_absent(out_ / unfinished_file)) write_file(out_ / unfinished_file, "");
        if (!resumes_) fs::remove(out_ / record_file);
    }
    is_shared_ = check_all_ranks_see_it();
    if (world_.rank() != 0) return;
    std::error_code absent;
    for (const fs::directory_entry& entry : fs::directory_iterator(out_ / checkpoints_folder, absent)) {
        if (entry.path().filename().string().starts_with(".step-")) fs::remove_all(entry, absent);
    }
    if (!resumes_ && !damaged_.empty())
        fs::rename(out_ / metrics_file, unused_name(out_ / fmt::format("metrics-to-damaged-{}.jsonl", damaged_[0])),
                   absent);
    // What can be rescued from them is for the user to say. Under their names, --keep would count them.
    for (const int64_t step : damaged_) {
        fs::rename(checkpoint_path(out_, step),
                   unused_name(out_ / checkpoints_folder / fmt::format("damaged-{}", step)));
    }
}

// Or the run would fail at its first save. One that has not asked for checkpoints goes on without them.
bool RunFolder::check_all_ranks_see_it() const {
    world_.barrier();
    const std::vector<int> seen = world_.all_gather_values(appears(out_ / unfinished_file, seconds_to_be_seen) ? 1 : 0);
    const auto blind = std::find(seen.begin(), seen.end(), 0);
    if (blind == seen.end()) return true;
    const std::string problem =
        fmt::format("--out {}: rank {} does not see it, but each rank saves its own part of a checkpoint there",
                    out_.string(), blind - seen.begin());
    if (settings_.asks_for_checkpoints()) throw InputError("{}. Choose a folder that all hosts share", problem);
    log::warning(problem + ". So this run cannot be resumed: if it must stop, it saves only the weights");
    return false;
}

void RunFolder::replace(const std::string& name, const std::function<void(const fs::path&)>& write) const {
    const fs::path path = out_ / name;
    const fs::path record_path = out_ / record_file;
    Json record = Json::object();
    world_.together([&] {
        if (world_.rank() != 0) return;
        if (fs::exists(record_path)) record = read_json(record_path);
        if (is_absent(path) || (record.contains(name) && record[name] == fingerprint_folder(path))) return;
        const fs::path aside = unused_name(out_ / (name + "-earlier"));
        fs::rename(path, aside);
        log::note(fmt::format("{} is not as this run left it, so it is kept as {}", path.string(), aside.string()));
    });
    write(path);
    if (world_.rank() != 0) return;
    record[name] = fingerprint_folder(path);
    try {
        write_whole(record_path, [&](const fs::path& partial) { write_json(partial, record); });
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the folder will only be kept, and not replaced
    }
}

void RunFolder::mark_finished() const {
    if (world_.rank() == 0) fs::remove(out_ / unfinished_file);
}

}  // namespace titanite
