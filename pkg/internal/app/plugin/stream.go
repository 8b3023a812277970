package plugin

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"sync"
)

// untilInputEnds makes a tool in a pod exit when its standard input closes, which happens however the plugin ends.
const untilInputEnds = "--until-input-ends"

// streamed is a line of JSON from a node, or the error that ended its lines.
type streamed[T any] struct {
	answer[T]
	err error
}

// stream runs a tool on every member until ctx ends. The channel is closed when no member is left.
func stream[T any](ctx context.Context, f *fleet, commandLine []string) <-chan streamed[T] {
	lines := make(chan streamed[T])
	var running sync.WaitGroup
	for _, m := range f.members {
		running.Go(func() { streamFrom(ctx, f, m, commandLine, lines) })
	}
	go func() {
		running.Wait()
		close(lines)
	}()
	return lines
}

func streamFrom[T any](ctx context.Context, f *fleet, m member, commandLine []string, lines chan<- streamed[T]) {
	input, inputWriter := io.Pipe()
	defer inputWriter.Close()
	output, outputWriter := io.Pipe()
	defer output.Close()
	go func() {
		outputWriter.CloseWithError(cmp.Or(f.run(ctx, m, commandLine, input, outputWriter),
			errors.New("its pod has stopped")))
	}()
	for decoder := json.NewDecoder(output); ; {
		line := streamed[T]{answer: answer[T]{node: m.node}}
		line.err = decoder.Decode(&line.report)
		if ctx.Err() != nil {
			return
		}
		select {
		case lines <- line:
		case <-ctx.Done():
		}
		if line.err != nil {
			return
		}
	}
}

func streamsEnded(ctx context.Context) error {
	if ctx.Err() != nil {
		return nil
	}
	return errors.New("no node answers")
}
