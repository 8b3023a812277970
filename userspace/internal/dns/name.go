package dns

import (
	"slices"
	"strings"
)

const (
	maxLabelSize = 63
	maxNameSize  = 255
)

// name is a domain name in wire format, uncompressed and with its final zero.
type name []byte

// stem is the labels of a name that come before some suffix.
type stem []byte

var root = name{0}

// toName encodes a domain that contract.CheckDomain accepts, without a final dot.
func toName(domain string) name {
	var encoded name
	for label := range strings.SplitSeq(domain, ".") {
		encoded = append(append(encoded, byte(len(label))), label...)
	}
	return append(encoded, 0)
}

// equal compares names without regard to ASCII case. A length byte is at most 63, so it is never taken for a letter.
func (n name) equal(other name) bool {
	return string(n) == string(other) ||
		slices.EqualFunc(n, other, func(a, b byte) bool { return lower(a) == lower(b) })
}

// cut returns the labels before suffix, if the name ends in it.
func (n name) cut(suffix name) (stem, bool) {
	start := 0
	for len(n)-start > len(suffix) {
		start += 1 + int(n[start])
	}
	return stem(n[:start]), n[start:].equal(suffix)
}

func (n name) endsIn(suffix name) bool {
	_, found := n.cut(suffix)
	return found
}

func (n name) isSingleLabel() bool { return len(n) == int(n[0])+2 }

func (n name) appendLower(buffer []byte) []byte {
	for _, c := range n {
		buffer = append(buffer, lower(c))
	}
	return buffer
}

// join fails when the result would be too long for a name.
func (s stem) join(suffix name) (name, bool) {
	if len(s)+len(suffix) > maxNameSize {
		return nil, false
	}
	return slices.Concat(name(s), suffix), true
}

func lower(c byte) byte {
	if 'A' <= c && c <= 'Z' {
		return c + 'a' - 'A'
	}
	return c
}
