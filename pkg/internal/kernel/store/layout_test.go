package store

import (
	"math/big"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/cilium/ebpf/btf"
)

func TestFieldAgreesWithBigIntegers(t *testing.T) {
	random := rand.New(rand.NewPCG(2, 2))
	number := func(data []byte) *big.Int {
		reversed := slices.Clone(data)
		slices.Reverse(reversed)
		return new(big.Int).SetBytes(reversed)
	}
	for range 5000 {
		data := make([]byte, 16)
		for i := range data {
			data[i] = byte(random.Uint32())
		}
		f, value := field{offset: random.IntN(65), width: 1 + random.IntN(64)}, random.Uint64()
		want := number(data)
		for bit := range f.width {
			want.SetBit(want, f.offset+bit, uint(value>>bit&1))
		}
		f.write(data, value)
		if number(data).Cmp(want) != 0 || f.read(data) != value&(1<<f.width-1) {
			t.Fatalf("%+v: wrote %#x, then read %#x from %x", f, value, f.read(data), data)
		}
	}
}

func TestConvert(t *testing.T) {
	bytes := func(n uint32) btf.Type { return &btf.Array{Index: unsigned(4), Type: unsigned(1), Nelems: n} }
	flags := func(first, second string) btf.Type {
		return &btf.Struct{Size: 1, Members: []btf.Member{
			{Name: first, Type: unsigned(1), BitfieldSize: 2},
			{Name: second, Type: unsigned(1), Offset: 2, BitfieldSize: 2},
		}}
	}
	a, b := member("a", unsigned(1)), member("b", unsigned(1))
	for name, c := range map[string]struct {
		from, to btf.Type
		in, want []byte // want is nil where the entry is lost
	}{
		"array grows": {
			packed(member("a", bytes(2)), b), packed(member("a", bytes(3)), b), []byte{1, 2, 3}, []byte{1, 2, 0, 3},
		},
		"bit fields swap": {flags("a", "b"), flags("b", "a"), []byte{0b0110}, []byte{0b1001}},
		"nested fields swap": {
			packed(member("in", packed(a, b))), packed(member("in", packed(b, a))), []byte{1, 2}, []byte{2, 1},
		},
		"anonymous union": {
			packed(a, b), packed(b, member("", &btf.Union{Size: 1, Members: []btf.Member{a}})), []byte{1, 2},
			[]byte{2, 1},
		},
		"typedef": {
			&btf.Typedef{Name: "u8", Type: unsigned(1)}, &btf.Volatile{Type: unsigned(2)}, []byte{0xff},
			[]byte{0xff, 0},
		},
		"sign extends":     {signed(1), signed(2), []byte{0xfe}, []byte{0xfe, 0xff}},
		"negative narrows": {signed(2), signed(1), []byte{0xfe, 0xff}, []byte{0xfe}},
		"enum widens":      {&btf.Enum{Size: 1}, &btf.Enum{Size: 4}, []byte{3}, []byte{3, 0, 0, 0}},
		"128 bits move": {
			packed(member("n", unsigned(16)), a), packed(a, member("n", unsigned(16))),
			append(slices.Repeat([]byte{7}, 16), 1), append([]byte{1}, slices.Repeat([]byte{7}, 16)...),
		},
		"too large":         {unsigned(2), unsigned(1), []byte{0, 1}, nil},
		"nothing in common": {packed(a), packed(b), []byte{1}, nil},
	} {
		got := make([]byte, sizeOf(c.to))
		if !newConverter(layoutOf(c.from, sizeOf(c.from)), layoutOf(c.to, sizeOf(c.to))).convert(c.in, got) {
			got = nil
		}
		equal(t, name, got, c.want)
	}
}
