// Videos: against transformers' reference case, in every form of record, and the files that ffmpeg is given.
#include "data/media/video.h"

#include <numeric>

#include "data/media/child_process.h"
#include "data/tokenizer/tokenizer.h"
#include "tests/support/reference_case.h"

namespace titanite::test {
namespace {

fs::path clip(const std::string& name) { return fixture("vl-video/videos/" + name); }

void ffmpeg(const Words& words) {
    ChildProcess process(words_of("ffmpeg -v error -y") + words);
    CHECK(process.sgetc() == EOF);
    const ChildProcess::Ending ending = process.finish();
    REQUIRE_MESSAGE(ending.succeeded, Json(ending.complaints).dump());
}

// Of a user's turn with this content, in a record with these other keys.
std::string chat_line(const std::string& content, const std::string& keys = "") {
    return fmt::format(
               R"({{"messages": [{{"role": "user", "content": {}}}, {{"role": "assistant", "content": "A"}}]{}}})",
               content, keys.empty() ? "" : ", " + keys) +
           "\n";
}

std::string chat_with(const std::string& video) { return chat_line(R"([{"type": "video", "video": )" + video + "}]"); }

Words words_for(const std::string& command, const fs::path& data, const fs::path& model = fixture("vl-video/model")) {
    return {command, "--model", model, "--data", data, "--media-root", clip("")};
}

std::vector<Json> inspect(const std::string& lines, const Words& flags = {}) {
    const Scratch scratch;
    return succeed(words_for("inspect", scratch.write("data.jsonl", lines)) + Words{"--json"} + flags).json_lines();
}

VideoProcessor processor_of(const std::string& settings, const VideoFlags& flags = {}) {
    const Scratch scratch;
    scratch.write("preprocessor_config.json", R"({"patch_size": 16, "image_mean": 0.5, "image_std": 0.5})");
    scratch.write("video_preprocessor_config.json", settings);
    return VideoProcessor::load(scratch.path(), ImageProcessor::load(scratch.path(), {}), flags);
}

std::vector<std::vector<uint8_t>> decode(const VideoFile& file, const std::vector<int64_t>& numbers) {
    std::vector<std::vector<uint8_t>> frames(numbers.size());
    int64_t bytes_read = 0;
    file.decode(
        numbers, [&](size_t place, const Image& image) { frames[place] = image.rgb; }, bytes_read);
    return frames;
}

TEST_CASE("video: the signal to save and stop does not end a decoder") {
    CHECK(ChildProcess({"bash", "-c", "kill -USR1 $$; kill -TERM $$"}).finish().succeeded);
}

TEST_CASE("video: tokens and labels equal transformers', with tool calls") {
    const ReferenceCase reference("vl-video");
    const std::vector<Json> samples = succeed(reference.words("inspect") + Words{"--json"}).json_lines();
    REQUIRE(samples.size() == reference.expected["samples"].size());
    for (size_t i = 0; i < samples.size(); i++) {
        for (const char* key : {"input_ids", "labels"}) CHECK(samples[i][key] == reference.expected["samples"][i][key]);
    }
}

TEST_CASE("video: training equals transformers', on one rank and in a mixed layout") {
    const ReferenceCase reference("vl-video");
    reference.check_training(1);
    reference.check_training(4, words_of("--cp 2 --pp 2"));
}

// The expected answer is transformers'.
TEST_CASE("video: generate answers a question about one") {
    const Words words{"generate", "--model", fixture("vl-video/model"), "--video", clip("tv.mp4"), "--prompt", "What"};
    CHECK(succeed(words + words_of("--max-new-tokens 7")).out == "Å:ha:haf:\n");
}

TEST_CASE("video: flat markers give the tokens of the chat as one string") {
    const Json sample = inspect(chat_line(R"("See: <video>.<video>")", R"("videos": [["two-0.png"], "brief.mp4"])"),
                                words_of("--video-markers flat"))[0];
    const Tokenizer tokenizer(fixture("vl-video/model"));
    std::string text;
    for (const int32_t id : sample["input_ids"]) text += tokenizer.decode(id);
    check_mentions(text, {"See: <0.0 seconds><|vision_start|><|video_pad|>", "pad|><|vision_end|>.<0.0 seconds>"});
    CHECK(sample["input_ids"] == Json(tokenizer.encode(text)));
}

TEST_CASE("video: one that the record holds equals its file") {
    Media held;
    held.bytes = std::make_shared<std::string>(read_file(clip("tv.mp4")));
    CHECK(decode(VideoFile(held), {40, 109}) == decode(VideoFile(clip("tv.mp4")), {40, 109}));
}

TEST_CASE("video: every form of record gives the same tokens") {
    const std::string frames = R"(["two-0.png", "two-1.png"])";
    const std::string marked = R"("Q<video><image><video>R")";
    const auto parts = [&](const std::string& first, const std::string& second) {
        return R"([{"text": "Q"}, )" + first + R"(, {"image": "six-0.png"}, )" + second + R"(, {"text": "R"}])";
    };
    const std::string lists = R"("images": ["six-0.png"], "videos": ["slow.mp4", )" + frames + "]";
    const std::vector<Json> samples = inspect(
        chat_line(parts(R"({"type": "video", "video": "slow.mp4"})", R"({"type": "video", "video": )" + frames + "}")) +
        chat_line(
            parts(R"({"type": "video_url", "video_url": {"url": "file:slow.mp4"}})", R"({"video": )" + frames + "}")) +
        chat_line(parts(R"({"type": "video", "path": "slow.mp4"})", R"({"type": "video"})"), R"("video": )" + frames) +
        chat_line(marked, lists) + R"({"conversations": [{"from": "human", "value": )" + marked +
        R"(}, {"from": "gpt", "value": "A"}], )" + lists + "}\n" + R"({"output": "A", "instruction": )" + marked +
        ", " + lists + "}");
    REQUIRE(samples.size() == 6);
    CHECK(samples[0]["images"].size() == 1);
    REQUIRE(samples[0]["videos"].size() == 2);
    CHECK(samples[0]["videos"][0]["frames"] == 9);
    for (const Json& sample : samples) {
        for (const char* key : {"input_ids", "labels", "images", "videos"}) CHECK(sample[key] == samples[0][key]);
    }
}

TEST_CASE("video: flags set the rate, the frames, the pixels and the markers, and are saved") {
    const Scratch scratch;
    const fs::path data = scratch.write("data.jsonl", chat_with(R"("slow.mp4")"));
    const Words list{"--data", scratch.write("list.jsonl", chat_with(R"(["two-0.png", "two-1.png"])"))};
    const Words flags = words_of("--video-fps 1 --video-max-frames 5 --video-max-pixels 400");
    const auto shown = [&](const Words& words) {
        return succeed(words + Words{"--video-markers", "flat", "--show", "2"}).out;
    };
    const std::string pair = "<|vision_start|><|video_pad|>×1<|vision_end|>";
    check_mentions(
        shown(words_for("inspect", data) + list + flags),
        {"user\n<0.8 seconds>" + pair + "<3.5 seconds>" + pair + "<5.5 seconds>" + pair + "<|im_end|>",
         "user\n<0.5 seconds><|vision_start|>", "slow.mp4: 5 frames of 44x30 → 8x8, 3 tokens\n", "videos: 2, with"});

    succeed(words_for("train", data) + flags + words_of("--steps 1 --batch-size 2 --out") + Words{scratch / "run"});
    CHECK(shown(words_for("inspect", data, scratch / "run/model")) == shown(words_for("inspect", data) + flags));
}

// The expected values are transformers'.
TEST_CASE("video: frames and sizes are chosen as the settings say") {
    const VideoProcessor usual = processor_of("{}");
    CHECK(usual.choose_frames(100, 25, {}) == std::vector<int64_t>{0, 14, 28, 42, 57, 71, 85, 99});
    CHECK(usual.choose_frames(6, 2, 1.7) == std::vector<int64_t>{0, 1, 2, 4, 5});
    CHECK(usual.choose_frames(1'000'000, 30, {}).size() == 768);
    CHECK(processor_of(R"({"fps": null, "num_frames": 3})").choose_frames(2, 30, {}) == std::vector<int64_t>{0, 0, 1});
    CHECK(processor_of(R"({"do_sample_frames": false})").choose_frames(900, 30, {}).size() == 900);

    const std::string size = R"({"size": {"shortest_edge": 4096, "longest_edge": 25165824})";
    CHECK(usual.grid_for({1920, 1080}, 7) == Grid{14, 26});
    CHECK(usual.grid_for({20, 7}, 4) == Grid{8, 20});
    CHECK(processor_of(size + "}").grid_for({1920, 1080}, 8) == Grid{68, 120});
    CHECK(processor_of(size + R"(, "cap_pixels_per_frame": true})").grid_for({1920, 1080}, 8) == Grid{40, 72});
    check_mentions(processor_of(R"({"image_mean": 0.4})").problem, {"video_preprocessor_config.json", "image_mean"});
    check_mentions(processor_of(R"({"fps": -1})").problem, {"fps"});
}

TEST_CASE("video: a jump into a file finds the same frames as a walk from its start") {
    const Scratch scratch;
    const Words files{scratch / "a.mp4", scratch / "-b c%d;$(x).mkv", scratch / "c.ts", scratch / "d.avi"};
    Words words{"-i", clip("tv.mp4")};
    for (const std::string& file : files) words = words + words_of("-c:v mpeg4 -g 12 -bf 2") + Words{"file:" + file};
    ffmpeg(words);
    for (const std::string& path : files) {
        INFO(path);
        const VideoFile file{fs::path(path)};
        REQUIRE(file.frames() == 110);
        std::vector<int64_t> all(file.frames());
        std::iota(all.begin(), all.end(), 0);
        const auto frames = decode(file, all);
        CHECK(frames[46] != frames[47]);
        CHECK(decode(file, {47, 48, 109}) == decltype(frames){frames[47], frames[48], frames[109]});
    }
}

TEST_CASE("video: a clip that was cut from an open group of pictures has the frames that can be decoded") {
    const Scratch scratch;
    const fs::path whole = scratch / "whole.mkv", cut = scratch / "cut.mkv";
    ffmpeg(Words{"-i", clip("tv.mp4")} +
           words_of("-c:v libx264 -x264-params open-gop=1:keyint=10:bframes=3:b-adapt=0:scenecut=0") + Words{whole});
    ffmpeg({"-ss", "1", "-i", whole, "-c", "copy", cut});
    const VideoFile before(whole), after(cut);
    const int64_t lost = before.frames() - after.frames();
    CHECK(lost == 20);
    CHECK(decode(after, {0, after.frames() - 1}) == decode(before, {lost, before.frames() - 1}));
    CHECK(decode(after, {15}) == decode(before, {lost + 15}));
}

TEST_CASE("video: a phone's rotation is applied") {
    const Scratch scratch;
    std::string bytes = read_file(clip("slow.mp4"));
    const size_t matrix = bytes.find("tkhd") + 44;  // a quarter turn clockwise, in big-endian 16.16 numbers
    bytes.replace(matrix, 20, std::string("\0\0\0\0\0\1\0\0\0\0\0\0\xff\xff\0\0\0\0\0\0", 20));
    const VideoFile stored(clip("slow.mp4")), turned(scratch.write("turned.mp4", bytes));
    REQUIRE(turned.size() == ImageSize{30, 44});
    const std::vector<uint8_t> before = decode(stored, {3})[0], after = decode(turned, {3})[0];
    int64_t wrong = 0;
    for (int64_t i = 0; i < 44 * 30; i++) wrong += after[3 * i] != before[3 * ((29 - i % 30) * 44 + i / 30)] ? 1 : 0;
    CHECK(wrong == 0);
}

TEST_CASE("video: only the pairs that are asked for are read") {
    const Scratch scratch;
    VideoSource source;
    for (const char* name : {"five-0.jpg", "five-1.jpg", "five-2.jpg"})
        source.frames.emplace_back(scratch.copy(clip(name), name));
    const VideoProcessor processor = processor_of("{}");
    int64_t bytes_read = 0;
    const Video video(std::make_shared<VideoSource>(source), processor, bytes_read);
    const int64_t pair_bytes = video.grid().patches() * processor.patches.patch_bytes();
    std::vector<uint8_t> both(2 * pair_bytes), second(pair_bytes);
    video.write_pairs(std::vector<int64_t>{0, 1}, processor.patches, both, bytes_read);
    for (const char* name : {"five-0.jpg", "five-1.jpg"}) fs::remove(scratch / name);
    video.write_pairs(std::vector<int64_t>{1}, processor.patches, second, bytes_read);
    CHECK(std::equal(second.begin(), second.end(), both.begin() + pair_bytes));
}

TEST_CASE("video: files that name other files, and broken ones, are refused") {
    const Scratch scratch;
    const auto error_of = [](const fs::path& path) { return input_error([&] { decode(VideoFile(path), {0, 100}); }); };
    ffmpeg({"-i", clip("tv.mp4"), "-c:v", "mpeg4", scratch / "other.ts", "-c", "copy", "-movflags", "faststart",
            scratch / "whole.mp4", "-frames:v", "1", scratch / "1.png"});
    const std::string playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nother.ts\n#EXT-X-ENDLIST\n";
    for (const fs::path& path : {scratch.write("list.m3u8", playlist), scratch.write("%d.png", "a name like a pattern"),
                                 scratch.write("script.mp4", "ffconcat version 1.0\nfile other.ts\n")}) {
        check_mentions(error_of(path), {path, "not an MP4"});
    }
    const std::string whole = read_file(scratch / "whole.mp4");
    check_mentions(error_of(scratch.write("cut.mp4", whole.substr(0, whole.size() / 2))), {"cut.mp4", "cannot decode"});
    check_mentions(error_of(scratch / "absent.mp4"), {"absent.mp4", "cannot open", "--media-root"});
}

TEST_CASE("video: a bad record is refused with its line and the way out") {
    const Scratch scratch;
    const auto refused = [&](const std::string& line, const std::string& cause, const Words& flags = {}) {
        check_refused(words_for("eval", scratch.write("data.jsonl", line)) + flags, {"data.jsonl:1", cause});
    };
    refused(chat_with(R"(["two-0.png", "six-0.png"])"), "one size");
    refused(chat_with("[]"), "no frames");
    refused(chat_with(R"("https://example.invalid/a.mp4")"), "web address");
    refused(chat_with(R"("slow.mp4", "fps": 0)"), "frames a second");
    refused(chat_with(R"("slow.mp4", "video_start": 3)"), "video_start");
    refused(chat_line(R"("<video><video>")", R"("video": "slow.mp4")"), "2 <video> markers");
    refused(chat_with(R"("slow.mp4")"), "only text", {"--model", fixture("qwen3/model")});
    refused(chat_with(R"("slow.mp4")"), "image_mean", {"--model", fixture("vl-odd/model"), "--bad-samples", "skip"});
}

TEST_CASE("video: a cut never falls inside one, and the advice works") {
    const Scratch scratch;
    const std::string line = chat_with(R"(["six-0.png", "six-1.png", "six-2.png", "six-3.png"])");
    const size_t length = inspect(line)[0]["input_ids"].size();
    const Words words = words_for("eval", scratch.write("data.jsonl", line));
    const Words limit{"--max-tokens", std::to_string(length - 8)};
    const std::string error = attempt(words + limit).errors;
    const size_t advice = error.find("--video-max-pixels");
    REQUIRE_MESSAGE(advice != error.npos, error);
    const Words flag = words_of(error.substr(advice, error.find('\n', advice) - advice));
    CHECK(inspect(line, limit + flag)[0]["cut"] == false);
}

TEST_CASE("video: without ffmpeg a file stops even a run that skips, and a list of frames works") {
    const Scratch scratch;
    const Words no_programs{"PATH=" + scratch.path().string()};
    const fs::path file = scratch.write("file.jsonl", chat_with(R"("slow.mp4")"));
    check_refused(words_for("eval", file) + words_of("--bad-samples skip"), {"install ffmpeg"}, 1, no_programs);
    const fs::path list = scratch.write("list.jsonl", chat_with(R"(["two-0.png", "two-1.png"])"));
    check_mentions(succeed(words_for("eval", list), 1, no_programs).errors, {"24", "--video-fps"});
}

}  // namespace
}  // namespace titanite::test
