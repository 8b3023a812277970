package store

import "github.com/cilium/ebpf"

// conversion rewrites the entries of one map in the layout of another.
type conversion struct {
	source, target table
	keys, values   converter
}

func newConversion(source, target *ebpf.Map) (conversion, error) {
	from, err := describe(source)
	if err != nil {
		return conversion{}, err
	}
	to, err := describe(target)
	if err != nil {
		return conversion{}, err
	}
	return conversion{from, to, newConverter(from.key, to.key), newConverter(from.value, to.value)}, nil
}

func (c conversion) convert(sourceKey, sourceValue []byte) (key, value []byte, ok bool) {
	key = make([]byte, c.target.key.size)
	value, ok = c.convertValue(sourceValue)
	return key, value, ok && c.keys.convert(sourceKey, key)
}

func (c conversion) convertValue(sourceValue []byte) (value []byte, ok bool) {
	value = make([]byte, c.target.valueBytes())
	ok = holdsData(c.target.Type()) && c.source.copies == c.target.copies
	for i := 0; ok && i < c.target.copies; i++ {
		ok = c.values.convert(sourceValue[i*c.source.stride:][:c.source.value.size],
			value[i*c.target.stride:][:c.target.value.size])
	}
	return value, ok
}
