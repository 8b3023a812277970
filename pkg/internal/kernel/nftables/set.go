package nftables

import (
	"golang.org/x/sys/unix"
)

const (
	// maxElementList keeps a list of elements under the 64 KiB that a netlink attribute can hold.
	maxElementList = 60 << 10
	// spareCapacity is the room that even an empty set has. It costs 16 KiB of hash buckets.
	spareCapacity = 1024
)

// set mirrors one of the table's sets or maps, and remembers what has changed since the last commit.
type set[K, V comparable] struct {
	// name is what the kernel calls the set: baseName and the suffix of the last rewrite.
	baseName, name string
	key            datatype[K]
	// value is the zero datatype unless the set is a map.
	value    datatype[V]
	elements map[K]V
	// committed holds the value as of the last commit for each key that has been touched since. It is nil until the
	// first commit, which writes all elements and so needs no record of changes.
	committed map[K]slot[V]
	// capacity is the most elements that the kernel's set can hold.
	capacity int
}

// slot is what a set holds under a key, if anything.
type slot[V comparable] struct {
	value   V
	present bool
}

// none is the value of a set that is no map.
type none = struct{}

// anySet is a set of whichever types.
type anySet interface {
	declare(b *batch, id uint32, suffix string)
	writeElements(b *batch)
	writeChanges(b *batch)
	writeProbe(b *batch)
	fits() bool
	settle()
}

func newMap[K, V comparable](name string, key datatype[K], value datatype[V]) *set[K, V] {
	return &set[K, V]{baseName: name, name: name, key: key, value: value, elements: map[K]V{}}
}

func newSet[K comparable](name string, key datatype[K]) *set[K, none] {
	return newMap(name, key, datatype[none]{})
}

func (s *set[K, V]) get(key K) slot[V] {
	value, present := s.elements[key]
	return slot[V]{value, present}
}

func (s *set[K, V]) put(key K, value V) {
	s.touch(key)
	s.elements[key] = value
}

func (s *set[K, V]) remove(key K) {
	s.touch(key)
	delete(s.elements, key)
}

func (s *set[K, V]) touch(key K) {
	if s.committed == nil {
		return
	}
	if _, touched := s.committed[key]; !touched {
		s.committed[key] = s.get(key)
	}
}

// settle makes the present elements the committed ones.
func (s *set[K, V]) settle() {
	if s.committed == nil || len(s.committed) > 0 {
		s.committed = map[K]slot[V]{}
	}
}

// committedElements yields the elements as of the last commit.
func (s *set[K, V]) committedElements(yield func(K, V) bool) {
	for key, value := range s.elements {
		if _, touched := s.committed[key]; !touched && !yield(key, value) {
			return
		}
	}
	for key, old := range s.committed {
		if old.present && !yield(key, old.value) {
			return
		}
	}
}

// declare creates the set, empty. The id has only to be unique in the transaction.
//
// A set with a size gets a hash table that never grows. One without would be resized again and again while it is
// filled, which takes most of a large transaction's time.
func (s *set[K, V]) declare(b *batch, id uint32, suffix string) {
	// The set is filled as of the last commit, which may include elements removed since. Those are all in s.committed.
	s.capacity = 2*(len(s.elements)+len(s.committed)) + spareCapacity
	s.name = s.baseName + suffix
	b.begin(unix.NFT_MSG_NEWSET, unix.NLM_F_CREATE|unix.NLM_F_EXCL)
	b.text(unix.NFTA_SET_NAME, s.name)
	b.number(unix.NFTA_SET_ID, id)
	b.number(unix.NFTA_SET_KEY_TYPE, s.key.id)
	b.number(unix.NFTA_SET_KEY_LEN, s.key.size())
	description := b.nest(unix.NFTA_SET_DESC)
	b.number(unix.NFTA_SET_DESC_SIZE, uint32(s.capacity))
	b.close(description)
	if s.value.encode != nil {
		b.number(unix.NFTA_SET_FLAGS, unix.NFT_SET_MAP)
		b.number(unix.NFTA_SET_DATA_TYPE, s.value.id)
		b.number(unix.NFTA_SET_DATA_LEN, s.value.size())
	}
	b.attribute(unix.NFTA_SET_USERDATA, setUserData(s.key.display, s.value.display))
}

func (s *set[K, V]) fits() bool { return len(s.elements) <= s.capacity }

// writeElements fills a new set as of the last commit.
func (s *set[K, V]) writeElements(b *batch) {
	added := elementList[K, V]{set: s, batch: b, operation: unix.NFT_MSG_NEWSETELEM}
	for key, value := range s.committedElements {
		added.append(key, value)
	}
	added.end()
}

// writeChanges brings the set from its committed elements to its present ones.
func (s *set[K, V]) writeChanges(b *batch) {
	// The kernel cannot change an element's value, so such an element is deleted and added.
	deleted := elementList[K, V]{set: s, batch: b, operation: unix.NFT_MSG_DELSETELEM}
	for key, old := range s.committed {
		if old.present && old != s.get(key) {
			deleted.append(key, old.value)
		}
	}
	deleted.end()
	added := elementList[K, V]{set: s, batch: b, operation: unix.NFT_MSG_NEWSETELEM}
	for key, old := range s.committed {
		if now := s.get(key); now.present && now != old {
			added.append(key, now.value)
		}
	}
	added.end()
}

// writeProbe asks for one committed element, which fails if the set has been flushed.
func (s *set[K, V]) writeProbe(b *batch) {
	asked := elementList[K, V]{set: s, batch: b, operation: unix.NFT_MSG_GETSETELEM}
	for key, value := range s.committedElements {
		asked.append(key, value)
		break
	}
	asked.end()
}

// elementList writes elements into as many messages as they need.
type elementList[K, V comparable] struct {
	set       *set[K, V]
	batch     *batch
	operation uint16
	// start is where the open list begins, or 0 if none is open.
	start int
}

func (l *elementList[K, V]) append(key K, value V) {
	b := l.batch
	if l.start == 0 {
		b.begin(l.operation, 0)
		b.text(unix.NFTA_SET_ELEM_LIST_SET, l.set.name)
		l.start = b.nest(unix.NFTA_SET_ELEM_LIST_ELEMENTS)
	}
	element := b.nest(unix.NFTA_LIST_ELEM)
	l.set.key.write(b, unix.NFTA_SET_ELEM_KEY, key)
	if l.set.value.encode != nil && l.operation == unix.NFT_MSG_NEWSETELEM {
		l.set.value.write(b, unix.NFTA_SET_ELEM_DATA, value)
	}
	b.close(element)
	b.elements++
	if len(b.bytes)-l.start > maxElementList {
		l.end()
	}
}

func (l *elementList[K, V]) end() {
	if l.start != 0 {
		l.batch.close(l.start)
		l.start = 0
	}
}
