// g2p MODEL.safetensors WORD...    prints each word's pronunciation in ARPAbet.
#include <cctype>
#include <sstream>

#include "g2p_model.hpp"

namespace {

/// The model's four marks, then the phonemes in alphabetical order, each vowel with its three stresses.
std::vector<std::string> phoneme_names() {
  std::vector<std::string> names{"<pad>", "<unk>", "<s>", "</s>"};
  std::istringstream sounds(
      "AA AE AH AO AW AY B CH D DH EH ER EY F G HH IH IY JH K L M N NG OW OY P R S SH T TH UH UW V W Y Z ZH");
  for (std::string sound; sounds >> sound;) {
    const bool vowel = sound.find_first_of("AEIOU") == 0;
    if (!vowel || sound == "UW") names.push_back(sound);  // the model also knows a UW without stress
    for (const char stress : std::string(vowel ? "012" : "")) names.push_back(sound + stress);
  }
  return names;
}

g2p::tokens spell(const std::string& word) {
  g2p::tokens letters;
  for (const char character : word) {
    const int letter = std::tolower(static_cast<unsigned char>(character));
    if (letter < 'a' || letter > 'z') throw example::error("\"" + word + "\" has a character outside a to z");
    letters.push_back(g2p::first_letter + letter - 'a');
  }
  letters.push_back(g2p::end_of_letters);
  return letters;
}

}  // namespace

int main(int argc, char** argv) {
  return example::guarded_main([&] {
    if (argc < 3) throw example::error("usage: g2p MODEL.safetensors WORD...");
    const std::vector<std::string> words(argv + 2, argv + argc);
    std::vector<g2p::tokens> spellings(words.size());
    std::transform(words.begin(), words.end(), spellings.begin(), spell);
    if (!example::gpu_present()) return example::skip();

    const example::safetensors file(argv[1]);
    const g2p::model model(file);
    example::device_memory memory;
    const std::vector<g2p::tokens> spoken = model.decode(model.encode(spellings, memory).state, memory);
    const std::vector<std::string> names = phoneme_names();
    for (std::size_t i = 0; i < words.size(); ++i) {
      std::printf("%-24s", words[i].c_str());
      for (const int phoneme : spoken[i]) std::printf(" %s", names.at(static_cast<std::size_t>(phoneme)).c_str());
      std::printf("\n");
    }
    return 0;
  });
}
