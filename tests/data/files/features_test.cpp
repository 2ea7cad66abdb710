// A recommender's data: records, and Criteo's TSV.
#include <zlib.h>

#include <cmath>

#include "data/dataset.h"
#include "data/files/feature_records.h"
#include "tests/support/program.h"

namespace titanite::test {
namespace {

RecordRules rules_for(int64_t dense, const std::vector<int64_t>& rows) {
    return {.features = std::make_shared<FeatureRules>(FeatureRules{dense, Words(rows.size(), "t"), rows})};
}

// The first integer and the first two hashes are given, and the other fields are empty.
std::string criteo_line(int label, const std::string& integer, const std::string& first, const std::string& second) {
    return fmt::format("{}\t{}{}{}\t{}{}\n", label, integer, std::string(13, '\t'), first, second,
                       std::string(24, '\t'));
}

const std::string criteo_text = criteo_line(1, "-3", "68fd1e64", "ff") + criteo_line(0, "", "", "ff") +
                                criteo_line(0, "95", "05db9164", "a") + criteo_line(1, "1", "68fd1e64", "b");

}  // namespace

TEST_CASE("features: the quick reader agrees with the parser of JSON, or leaves the line to it") {
    const std::string plain = R"({"label": 1, "dense": [0.1, -2, 1e-3], "sparse": [[7, 7, 5000000000], []]})";
    const Features expected{{1}, {0.1F, -2, 1e-3F}, {3, 0}, {7, 7, 5'000'000'000}};
    CHECK(read_plain_features(plain) == expected);
    CHECK(read_features(Json::parse(plain)) == expected);
    CHECK(read_plain_features(R"( {"sparse":[[7,7,5000000000],[ ]],"dense":[0.1,-2.0,0.001],"label":1.0} )"
                              "\r") == expected);
    for (size_t cut = 0; cut < plain.size(); cut++) CHECK(!read_plain_features(plain.substr(0, cut)));
    CHECK(!read_plain_features(plain + plain));
}

TEST_CASE("features: a bad record's error names its cause") {
    const Scratch scratch;
    const auto problem_of = [&](const std::string& fields) {
        const Dataset dataset({scratch.write("data.jsonl", "{" + fields + "}\n")}, rules_for(1, {3, 9}));
        return input_error([&] { dataset.read(0); });
    };
    const std::string start = R"("label": 0, "dense": [1], "sparse": )";
    CHECK(problem_of(start + R"([[2], [8]], "user": "other keys are passed over")") == "no error");
    check_mentions(problem_of(start + "[[3], []]"), {"id 3 is outside", "0 to 2"});
    check_mentions(problem_of(start + "[[], [-1]]"), {"id -1 is outside"});
    check_mentions(problem_of(start + "[[4294967296], []]"), {"id 4294967296 is outside"});
    check_mentions(problem_of(start + "[[1.5], []]"), {"1.5", "not the number of a row"});
    check_mentions(problem_of(start + "[[1]]"), {"1 bag", "2 tables"});
    check_mentions(problem_of(start + "[1, 2]"), {"must be a list of rows"});
    check_mentions(problem_of(R"("label": 2, "dense": [1], "sparse": [[], []])"), {"0 or 1"});
    check_mentions(problem_of(R"("label": 1, "dense": [1, 2], "sparse": [[], []])"), {"2 numbers"});
    check_mentions(problem_of(R"("label": 1, "dense": [1e39], "sparse": [[], []])"), {"not a finite number"});
    check_mentions(problem_of(R"("text": "hello")"), {"no \"label\""});
}

TEST_CASE("features: Criteo's integers are shifted and its hashes numbered, however the file is saved") {
    const Scratch scratch;
    std::string windows = "\xef\xbb\xbf";
    for (const char letter : criteo_text) windows += letter == '\n' ? " \r\n" : std::string(1, letter);
    gzFile packed = gzopen((scratch / "day_0.gz").c_str(), "wb");
    gzputs(packed, criteo_text.c_str());
    gzclose(packed);
    for (const fs::path& path :
         {scratch.write("day_0", criteo_text), scratch.write("train.txt", windows), scratch / "day_0.gz"}) {
        const Dataset dataset({path}, rules_for(13, std::vector<int64_t>(26, 4)));
        REQUIRE(dataset.size() == 4);
        const std::array<std::array<int64_t, 3>, 4> ids{{{2, 2, 2}, {3, 2, 2}, {0, 3, 2}, {2, 0, 2}}};  // modulo 4
        for (int line = 0; line < 4; line++) {
            const Features sample = dataset.read(line).features;
            CHECK(sample.labels[0] == std::array{1, 0, 0, 1}[line]);
            CHECK(sample.dense[0] == static_cast<float>(std::log(std::array{2, 5, 100, 6}[line])));
            CHECK(sample.dense[12] == static_cast<float>(std::log(5)));
            CHECK(std::ranges::equal(std::span(sample.ids).first(3), ids[line]));
        }
    }
}

TEST_CASE("features: a model keeps Criteo's numbering for the data that it meets later") {
    const Scratch scratch;
    succeed({"new", "--model", "tiny-dlrm", "--out", scratch / "new"});
    const Words train{"train", "--model", scratch / "new", "--init", "scratch", "--out", scratch / "run", "--data"};
    check_refused(train + Words{scratch.write("bad.tsv", criteo_text + criteo_line(1, "1", "xyz", ""))},
                  {"bad.tsv:5", "field 15", "xyz"});
    check_refused(train + Words{scratch.write("short.tsv", criteo_text.substr(2))}, {"short.tsv:1", "39 fields"});
    succeed(train + Words{scratch.write("day_0", criteo_text), "--save-every", "1"});
    succeed({"export", "--checkpoint", scratch / "run", "--out", scratch / "exported"});

    for (const char* model : {"run/model", "exported"}) {
        const RecordRules rules = rules_for(13, std::vector<int64_t>(26, 100));
        rules.features->criteo = CriteoNumbering::read(scratch / model);
        const Features later =
            Dataset({scratch.write("day_1", criteo_line(0, "-9", "05db9164", "c"))}, rules).read(0).features;
        CHECK(later.ids[0] == 4);    // as in training
        CHECK(later.ids[1] == 5);    // the next that is free
        CHECK(later.dense[0] == 0);  // below all that training saw
        CHECK(later.dense[1] == static_cast<float>(std::log(5)));
    }

    // Scoring numbers nothing, so the order of the lines does not matter.
    const std::string first = criteo_line(0, "1", "aa", "bb"), second = criteo_line(1, "2", "cc", "dd");
    const auto scores = [&](const std::string& text) {
        return succeed({"eval", "--json", "--model", scratch / "run/model", "--data", scratch.write("day_2", text)})
            .out;
    };
    CHECK(scores(first + second) == scores(second + first));
}

TEST_CASE("features: a folder of Criteo's days is read whole, and the saved numbering is training's on any ranks") {
    const Scratch scratch;
    scratch.write("days/day_0", criteo_text);
    scratch.write("days/day_1", criteo_text);
    succeed({"new", "--model", "tiny-dlrm", "--out", scratch / "new"});
    const Words train{"train", "--model", scratch / "new", "--init", "scratch", "--data", scratch / "days", "--out"};
    succeed(train + Words{scratch / "alone"});
    CHECK(read_lines(scratch / "alone/metrics.jsonl").at(0)["label_tokens"] == 8);
    const fs::path held_out = scratch.write("day_2", criteo_line(0, "1", "aa", "bb"));
    succeed(train + Words{scratch / "placed", "--place", "sparse=0", "--eval-data", held_out}, 2);
    CHECK(read_file(scratch / "placed/model/criteo.json") == read_file(scratch / "alone/model/criteo.json"));
}

}  // namespace titanite::test
