package sock

import "fmt"

// Bundle is a list of descriptors that goes to or came from another process.
// The state that travels with it refers to them by their place.
type Bundle struct {
	Descriptors []int
}

// Add appends fd and returns its place.
func (b *Bundle) Add(fd FD) int {
	b.Descriptors = append(b.Descriptors, int(fd))
	return len(b.Descriptors) - 1
}

// Take moves a descriptor out of the bundle.
func (b *Bundle) Take(place int) (FD, error) {
	if place < 0 || place >= len(b.Descriptors) || FD(b.Descriptors[place]) == None {
		return None, fmt.Errorf("descriptor %d of %d is missing or used twice", place, len(b.Descriptors))
	}
	fd := FD(b.Descriptors[place])
	b.Descriptors[place] = int(None)
	return fd, nil
}

// Close closes the descriptors that were not taken.
func (b *Bundle) Close() {
	for _, fd := range b.Descriptors {
		FD(fd).Close()
	}
	b.Descriptors = nil
}
