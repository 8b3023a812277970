package manifests

import (
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"os"

	"github.com/sluice-proxy/sluice/pkg/internal/cluster/yamltree"
)

// maxManifestSize is twice what 250,000 endpoints take.
const maxManifestSize = 256 << 20

// manifest is one file, and the last good form of each object that it has had.
type manifest struct {
	path string
	// seen describes the file as it was last read.
	seen  os.FileInfo
	items map[identity]*item
	// documents caches each decoded document by the hash of its text, so that an edit decodes only those that changed.
	documents map[[sha256.Size]byte]*decoded
	errors    []string
	// whole is true once the file has been read without a serious fault.
	whole bool
}

func (m *manifest) isCurrent(info os.FileInfo) bool {
	return m.seen != nil && os.SameFile(m.seen, info) && m.seen.Size() == info.Size() &&
		m.seen.ModTime().Equal(info.ModTime())
}

func readLimited(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	if info, err := file.Stat(); err == nil && info.Size() > maxManifestSize {
		return nil, fmt.Errorf("%s: the file is larger than %d MiB: split it", path, maxManifestSize>>20)
	}
	return io.ReadAll(io.LimitReader(file, maxManifestSize))
}

// load reads the file anew.
func (m *manifest) load(nodeName string) {
	data, err := readLimited(m.path)
	if err != nil {
		m.seen, m.errors = nil, []string{err.Error()}
		return
	}
	m.parse(data, nodeName)
}

// parse removes no object while the file has a serious fault, since the object
// may be in the part that cannot be read.
func (m *manifest) parse(data []byte, nodeName string) {
	items, documents, sound := map[identity]*item{}, map[[sha256.Size]byte]*decoded{}, true
	all, room := splitDocuments(data), yamltree.MaxExpansion
	if len(all) > maxDocuments {
		m.errors = []string{
			fmt.Sprintf("%s: the file has more than the limit of %d documents: split it", m.path, maxDocuments),
		}
		return
	}
	m.errors = nil
	for _, doc := range all {
		sum := sha256.Sum256(doc.text)
		result := m.documents[sum]
		if result == nil {
			result = decodeDocument(doc.text, nodeName, room)
		}
		if result == nil || result.expansion > room {
			result = &decoded{faults: []fault{{line: 1, text: yamltree.ErrExpansion.Error()}}}
		} else {
			documents[sum], room = result, room-result.expansion
		}
		for _, fault := range result.faults {
			m.errors, sound = append(m.errors, fault.describe(m.path, doc)), sound && fault.harmless
		}
		for _, item := range result.items {
			items[item.identity] = item
		}
	}
	if !sound {
		kept := map[identity]*item{}
		maps.Copy(kept, m.items)
		maps.Copy(kept, items)
		items = kept
	}
	m.items, m.documents, m.whole = items, documents, m.whole || sound
}
