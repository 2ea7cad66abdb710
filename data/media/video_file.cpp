#include "data/media/video_file.h"

#include <algorithm>
#include <charconv>
#include <istream>
#include <limits>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "core/json.h"
#include "data/files/json_text.h"
#include "data/media/media_file.h"
#include "data/setup_error.h"

namespace titanite {
namespace {

// Those that hold their own pictures. Playlists, scripts and numbered images name other files, and so are not here.
constexpr const char* containers = "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,gif";

std::optional<int64_t> whole_number(std::string_view text) {
    int64_t number = 0;
    if (std::from_chars(text.data(), text.data() + text.size(), number).ec != std::errc()) return std::nullopt;
    return number;
}

// Of text like "30000/1001". 0 where it is unknown.
double fraction(std::string_view text) {
    const int64_t below = whole_number(text.substr(text.find('/') + 1)).value_or(0);
    return below > 0 ? static_cast<double>(whole_number(text).value_or(0)) / static_cast<double>(below) : 0;
}

// An expression of ffmpeg's: whether `variable` is one of the ascending `values`. It searches by halves, since the
// depth of an expression is limited.
std::string is_one_of(const char* variable, std::span<const int64_t> values) {
    if (values.size() == 1) return fmt::format("eq({},{})", variable, values[0]);
    const size_t half = values.size() / 2;
    return fmt::format("if(lt({},{}),{},{})", variable, values[half], is_one_of(variable, values.first(half)),
                       is_one_of(variable, values.subspan(half)));
}

constexpr int64_t untimed_frame = std::numeric_limits<int64_t>::min();

// Drops the frames that come before the key frame at `key`: those stored before it, and those stored right after it but
// shown earlier. Matroska lacks only the times that would be negative; elsewhere a missing one says nothing.
std::vector<int64_t> from_key_frame(const std::vector<int64_t>& times, size_t key, bool is_matroska) {
    const auto is_earlier = [&](int64_t time) { return time < times[key] && (time != untimed_frame || is_matroska); };
    std::vector<int64_t> kept{times[key]};
    kept.insert(kept.end(), std::find_if_not(times.begin() + static_cast<int64_t>(key) + 1, times.end(), is_earlier),
                times.end());
    return kept;
}

}  // namespace

// A sample is read once to be measured and again to be loaded, and ffprobe needs a tenth of a second just to start.
std::shared_ptr<const VideoFile> VideoFile::open(const Media& source, int64_t& bytes_read) {
    if (source.bytes) return std::make_shared<const VideoFile>(source);
    static std::mutex mutex;
    static std::map<std::tuple<fs::path, int64_t, fs::file_time_type>, std::shared_ptr<const VideoFile>> known;
    static int64_t known_frames = 0;

    const fs::path& path = source.path;
    std::error_code ignored;
    const std::tuple key{path, open_media_file(path).size(), fs::last_write_time(path, ignored)};
    if (const std::scoped_lock lock(mutex); known.contains(key)) return known.at(key);
    const auto file = std::make_shared<const VideoFile>(source);
    bytes_read += file->bytes_;
    const std::scoped_lock lock(mutex);
    if (known.size() >= 4096 || known_frames > most_frames_in_file) {
        known.clear();
        known_frames = 0;
    }
    known_frames += file->frames();
    return known[key] = file;
}

std::unique_ptr<ChildProcess> VideoFile::start(Words before, const Words& after) const {
    // With "file:" before it, no name is taken for an option or an address.
    const std::string input = "file:" + (source_.bytes ? "/dev/stdin" : source_.path.string());
    before.insert(before.end(), {"-v", "error", "-max_pixels", std::to_string(most_image_pixels), "-protocol_whitelist",
                                 "file", "-format_whitelist", containers, "-i", input});
    before.insert(before.end(), after.begin(), after.end());
    try {
        return std::make_unique<ChildProcess>(before, source_.bytes ? *source_.bytes : std::string_view());
    } catch (const std::system_error& error) {
        throw SetupError(
            "cannot run {} ({}), which video files need; install ffmpeg, or give videos as lists of frames", before[0],
            error.code().message());
    }
}

InputError VideoFile::unreadable(const std::vector<std::string>& complaints) const {
    std::string_view cause = complaints.empty() ? std::string_view("frames are missing") : complaints[0];
    if (cause.find("not on whitelist") != cause.npos) {
        return InputError("{}: not an MP4, MOV, MKV, WebM, AVI, MPEG, FLV, Ogg, WMV or GIF video; convert it to one",
                          source_.name());
    }
    // A line opens with the file's name, or with the part of ffmpeg that speaks, as in "[h264 @ 0x55d0c8] ".
    if (cause.starts_with("file:")) cause.remove_prefix(cause.rfind(' ', cause.rfind(": ") + 1) + 1);
    if (cause.starts_with('[') && cause.find("] ") != cause.npos) cause.remove_prefix(cause.find("] ") + 2);
    return InputError("{}: cannot decode the video ({}); copy it again, or encode it anew with ffmpeg", source_.name(),
                      excerpt(cause));
}

VideoFile::VideoFile(Media source)
    : source_(std::move(source)), bytes_(source_.bytes ? 0 : open_media_file(source_.path).size()) {
    constexpr const char* entries =
        "library_version=name,major:packet=pts,flags:stream=width,height,avg_frame_rate,r_frame_rate,time_base:"
        "stream_side_data_list:format=format_name";  // ffprobe 4 cannot be asked for the rotation alone
    bool has_key = false;
    std::optional<size_t> first_key;  // its place in times_
    const auto take_packet = [&](int /*depth*/, Json::parse_event_t event, const Json& packet) {
        if (event != Json::parse_event_t::object_end || !packet.contains("flags")) return true;
        const std::string flags = packet["flags"];
        const bool is_shown = flags.find('D') == flags.npos;  // or an edit has cut it out
        if (flags.starts_with('K') && !std::exchange(has_key, true) && is_shown) first_key = times_.size();
        if (is_shown) times_.push_back(packet.value("pts", untimed_frame));
        if (frames() > most_frames_in_file)
            throw InputError("{}: over the limit of {} frames; cut it shorter", source_.name(), most_frames_in_file);
        return false;  // there may be millions, so the parser need not keep it
    };
    const auto probe = start({"ffprobe"}, {"-select_streams", "V:0", "-of", "json", "-show_entries", entries});
    std::istream output(probe.get());
    const Json facts = Json::parse(output, take_packet, /*allow_exceptions=*/false);
    ChildProcess::Ending ending = probe->finish();
    if (!ending.succeeded || !facts.is_object()) throw unreadable(ending.complaints);
    const std::string format = facts.value(Json::json_pointer("/format/format_name"), "");
    const Json stream = facts.value(Json::json_pointer("/streams/0"), Json::object());
    for (const Json& library : facts.value("library_versions", Json::array())) {
        if (library.value("name", "") == "libavformat") has_fps_mode_ = library.value("major", 0) >= 60;
    }
    // A file that is cut off ends with success, but its container complains. A codec also does of harmless things.
    std::erase_if(ending.complaints, [&](const auto& line) { return !line.starts_with("[" + format + " @"); });
    if (!ending.complaints.empty()) throw unreadable(ending.complaints);

    // In a clip that was cut without encoding it anew, the frames before the first key frame may need pictures that are
    // gone. Only the decoder can tell: it then starts with the key frame.
    const bool is_matroska = format.starts_with("matroska");
    std::vector<int64_t> kept = first_key ? from_key_frame(times_, *first_key, is_matroska) : times_;
    if (kept.size() < times_.size()) {
        constexpr size_t decoder_delay = 32;  // in packets, at most
        const std::string packets = fmt::format("%+#{}", times_.size() - kept.size() + decoder_delay);
        const auto decoder = start({"ffprobe"}, {"-select_streams", "V:0", "-of", "json", "-read_intervals", packets,
                                                 "-show_entries", "frame=key_frame"});
        std::istream listing(decoder.get());
        const Json decoded = Json::parse(listing, nullptr, /*allow_exceptions=*/false);
        if (decoder->finish().succeeded && decoded.is_object() &&
            decoded.value(Json::json_pointer("/frames/0/key_frame"), 0) == 1)
            times_ = std::move(kept);
    }

    size_ = {stream.value<int64_t>("width", 0), stream.value<int64_t>("height", 0)};
    for (const Json& side_data : stream.value("side_data_list", Json::array())) {
        if (std::abs(side_data.value("rotation", 0)) % 180 == 90) std::swap(size_.width, size_.height);
    }
    fps_ = fraction(stream.value("avg_frame_rate", ""));
    if (fps_ <= 0) fps_ = fraction(stream.value("r_frame_rate", ""));
    if (times_.empty() || size_.width <= 0 || size_.height <= 0 || fps_ <= 0)
        throw InputError("{}: there are no frames in it; give a file that has a video stream", source_.name());
    if (size_.width * size_.height > most_image_pixels) {
        throw InputError("{}: {} x {} is over the limit of {} pixels; scale it down", source_.name(), size_.width,
                         size_.height, most_image_pixels);
    }

    std::sort(times_.begin(), times_.end());  // frames are stored in the order of decoding
    tick_ = fraction(stream.value("time_base", ""));
    const bool indexed = format.starts_with("mov") || is_matroska;
    seekable_ =
        indexed && times_[0] != untimed_frame && std::adjacent_find(times_.begin(), times_.end()) == times_.end();
}

void VideoFile::decode(std::span<const int64_t> numbers, const Take& take, int64_t& bytes_read) const {
    constexpr size_t most_at_once = 1024;  // so that the list of frames fits in one argument
    for (size_t first = 0; first < numbers.size(); first += most_at_once) {
        const auto some = numbers.subspan(first, std::min(most_at_once, numbers.size() - first));
        decode_some(some, first, take);
        const int64_t passed = some.back() + 1 - (seekable_ ? some.front() : 0);
        bytes_read += static_cast<int64_t>(static_cast<double>(bytes_) / frames() * passed);  // an estimate
    }
}

// Where it can, this jumps to the key frame before the first one wanted, and picks frames by their times. Where it
// cannot, or the file's index misleads, it counts frames from the start.
void VideoFile::decode_some(std::span<const int64_t> numbers, size_t first_place, const Take& take) const {
    Image frame{size_, std::vector<uint8_t>(3 * size_.width * size_.height)};
    for (bool jump = seekable_ && numbers[0] > 0;; jump = false) {
        std::vector<int64_t> picked(numbers.begin(), numbers.end());
        Words words{"ffmpeg", "-nostdin", "-xerror", "-reinit_filter", "0"};
        if (jump) {
            for (int64_t& each : picked) each = times_[each];
            const std::string seconds = fmt::format("{:.6f}", static_cast<double>(picked[0]) * tick_);
            words.insert(words.end(), {"-copyts", "-noaccurate_seek", "-seek_timestamp", "1", "-ss", seconds});
        }
        // A stream may change its size on the way. The filters must then go on counting, and keep to the first size.
        const std::string filters = fmt::format("select='{}',scale={}:{}:flags=bilinear,format=rgb24,setpts=N/TB",
                                                is_one_of(jump ? "pts" : "n", picked), size_.width, size_.height);
        const auto decoder =
            start(words, {"-map", "0:V:0", "-vf", filters, has_fps_mode_ ? "-fps_mode" : "-vsync", "passthrough",
                          "-frames:v", std::to_string(numbers.size()), "-f", "rawvideo", "-"});
        size_t done = 0;
        while (decoder->read(frame.rgb) && done < numbers.size()) take(first_place + done++, frame);
        const ChildProcess::Ending ending = decoder->finish();
        if (ending.succeeded && done == numbers.size()) return;
        if (!jump) throw unreadable(ending.complaints);
    }
}

}  // namespace titanite
