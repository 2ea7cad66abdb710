#include "commands/train/report/report_samples.h"

#include "commands/train/report/html.h"
#include "core/text.h"
#include "data/media/video.h"

namespace titanite {
namespace {

constexpr int64_t samples_shown = 4;
constexpr size_t pictures_shown = 4;   // of a sequence
constexpr int64_t tokens_shown = 300;  // at each end of its text

std::vector<std::string> pictures_of(const Sample& side) {
    std::vector<std::string> pictures;
    for (const SampleImage& image : side.images) {
        const std::string name = escape_html(image.source.name());
        int64_t bytes_read = 0;
        if (pictures.size() >= pictures_shown || (image.video && image.video->is_file())) {
            pictures.push_back(fmt::format("<small>[{}]</small>", name));
        } else {
            pictures.push_back(fmt::format(R"(<img src="{0}" alt="{1}" title="{1}">)",
                                           thumbnail_uri(read_image(image.source, bytes_read)), name));
        }
    }
    return pictures;
}

// Joins neighbouring tokens of one kind, and never cuts a character.
class Runs {
public:
    void add_token(const std::string& bytes, std::string_view kind) {
        if (kind != kind_ && !bytes.empty() && (bytes[0] & 0xc0) != 0x80) {
            add_html("");
            kind_ = kind;
        }
        text_ += bytes;
    }

    const std::string& add_html(std::string_view html) {
        const std::string text = escape_html(std::exchange(text_, ""));
        html_ += kind_.empty() || text.empty() ? text : fmt::format(R"(<span class="{}">{}</span>)", kind_, text);
        return html_ += html;
    }

private:
    std::string html_;
    std::string text_;
    std::string_view kind_;
};

}  // namespace

ReportSamples::ReportSamples(const SampleReader& reader, const DataTally& tally, const Encoder& encoder,
                             const World& world)
    : encoder_(encoder), world_(world) {
    const Dataset& dataset = reader.dataset();
    const std::vector<int> open = world.all_gather_values(dataset.is_open() ? 1 : 0);
    if (std::ranges::find(open, 1) - open.begin() != world.rank()) return;
    for (int64_t index = 0; index < dataset.size() && std::ssize(shown_) < samples_shown; index++) {
        if (std::ranges::count(tally.skipped, index, &DataTally::Skipped::index) > 0) continue;
        Shown shown{dataset.place(index).text(), encoder.encode(dataset.read(index))};
        for (const Sample& side : shown.sample.sides()) shown.pictures.push_back(pictures_of(side));
        shown_.push_back(std::move(shown));
    }
}

void ReportSamples::note(const BatchPlan& plan, const BatchResult& result) {
    result.for_each_sample(plan, [&](int sample, std::span<const LabelScore> labels) {
        if (passed_ + sample >= samples_shown) return;
        for (const LabelScore& label : labels) scored_.push_back({passed_ + sample, label.loss, label.hit});
    });
    passed_ += std::ssize(plan.samples);
}

std::string ReportSamples::take_html() {
    passed_ = 0;
    std::vector<std::vector<LabelScore>> labels(samples_shown);
    for (const std::string& text : world_.all_gather(std::exchange(scored_, Json::array()).dump())) {
        for (const Json& label : Json::parse(text))
            labels[label[0]].push_back({label[1].is_null() ? NAN : label[1].get<float>(), label[2]});
    }
    std::string html;
    for (size_t i = 0; i < shown_.size(); i++) {
        if (std::ssize(labels[i]) == shown_[i].sample.shape().labels) html += html_of(shown_[i], labels[i]);
    }
    html = std::ranges::max(world_.all_gather(html));
    if (html.empty()) return html;
    return R"(<p><small>At the latest evaluation, each supervised token <span class="hit">was</span> or )"
           R"(<span class="miss">was not</span> the model's likeliest.</small></p>)" +
           html;
}

// Of a pair's rejected side, only what differs is worth showing.
std::string ReportSamples::html_of(const Shown& shown, std::span<const LabelScore> labels) const {
    const std::vector<Sample> sides = shown.sample.sides();
    std::string html = fmt::format("<h3>{}</h3>\n", escape_html(shown.place));
    for (size_t index = 0; index < sides.size(); index++) {
        const Sample& side = sides[index];
        const std::span own = labels.first(side.shape().labels);
        labels = labels.subspan(own.size());
        int64_t first = 0;
        if (index > 0 && shown.pictures[1] == shown.pictures[0]) {
            const auto is_common = [&](int64_t i) {
                return i < std::ssize(sides[0].input_ids) && side.input_ids[i] == sides[0].input_ids[i];
            };
            while (side.labels[first] == no_label && is_common(first)) first++;
        }
        const double loss = Scores::of(own).loss;
        const std::string score = sides.size() > 1
                                      ? fmt::format("{}: log p {:.2f}", index == 0 ? "chosen" : "rejected", -loss)
                                  : own.empty() ? "no supervised token"
                                                : fmt::format("loss {:.4f}", loss / static_cast<double>(own.size()));
        html +=
            fmt::format("<small>{}</small><pre>\n{}</pre>\n", score, html_of(side, shown.pictures[index], first, own));
    }
    return html;
}

std::string ReportSamples::html_of(const Sample& side, const std::vector<std::string>& pictures, int64_t first,
                                   std::span<const LabelScore> labels) const {
    const int64_t end = std::ssize(side.input_ids);
    Runs runs;
    size_t image = 0, label = 0;
    int64_t written = 0, left_out = 0;
    const auto end_gap = [&] {
        if (left_out > 0)
            runs.add_html(fmt::format("<small>[{}]</small>", count_of(std::exchange(left_out, 0), "more token")));
    };
    for (int64_t at = 0; at < end; at++) {
        if (image < side.images.size() && side.images[image].first_token == at) {
            if (at >= first && (written < tokens_shown || image < pictures_shown)) {
                end_gap();
                runs.add_html(pictures[image]);
            }
            at += encoder_.options().images->tokens(side.images[image++].grid) - 1;
            continue;
        }
        const char* kind = side.labels[at] == no_label ? "" : labels[label++].hit != 0 ? "hit" : "miss";
        if (at < first) continue;
        if (written++ >= tokens_shown && end - at > tokens_shown) {
            left_out++;
            continue;
        }
        end_gap();
        runs.add_token(encoder_.tokenizer().decode(side.input_ids[at]), kind);
    }
    return runs.add_html("");
}

}  // namespace titanite
